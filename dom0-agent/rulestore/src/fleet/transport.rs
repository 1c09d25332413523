//! TCP and TLS to a member of etcd.
//!
//! The client library's own way to OpenSSL leaves Nagle's algorithm on, which costs 40 ms a request.

use std::pin::Pin;

use anyhow::{Result, bail};
use hyper_util::rt::TokioIo;
use openssl::ssl::{SslConnector, SslMethod};
use openssl::x509::X509VerifyResult;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio_openssl::SslStream;
use tonic::transport::Channel;
use xfilter_config::{self as config, Endpoint, FilePath};

trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}

fn tls(fleet: &config::Fleet) -> Result<SslConnector> {
    let mut tls = SslConnector::builder(SslMethod::tls_client())?;
    tls.set_alpn_protos(b"\x02h2")?;
    if let Some(FilePath(authority)) = &fleet.ca {
        config::tls::trust_only(&mut tls, authority)?;
    }
    if let Some((certificate, key)) = fleet.identity()? {
        config::tls::present(&mut tls, certificate, key)?;
    }
    Ok(tls.build())
}

async fn dial(endpoint: &Endpoint, fleet: &config::Fleet) -> Result<Box<dyn Stream>> {
    let host = endpoint.host.trim_matches(['[', ']']);
    let tcp = TcpStream::connect((host, endpoint.port)).await?;
    tcp.set_nodelay(true)?;
    if !endpoint.uses_tls {
        return Ok(Box::new(tcp));
    }
    let mut stream = SslStream::new(tls(fleet)?.configure()?.into_ssl(host)?, tcp)?;
    match (Pin::new(&mut stream).connect().await, stream.ssl().verify_result()) {
        (Ok(()), _) => Ok(Box::new(stream)),
        (Err(error), X509VerifyResult::OK) => bail!("TLS fails: {error}"),
        (_, verdict) => bail!("its certificate is not accepted: {verdict}"),
    }
}

/// It has one connection and makes no other, as a new one may be to an etcd with another history.
pub async fn connect(endpoint: &Endpoint, fleet: &config::Fleet) -> Result<Channel> {
    let mut stream = Some(TokioIo::new(dial(endpoint, fleet).await?));
    let once = tower::service_fn(move |_| {
        std::future::ready(stream.take().ok_or("the connection is lost"))
    });
    Ok(Channel::from_shared(endpoint.to_string())?.connect_with_connector(once).await?)
}
