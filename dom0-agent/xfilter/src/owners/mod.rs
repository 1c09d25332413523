//! The TLS listener for VMs' owners. It shares no route with the operator's API.

mod ration;
mod routes;
mod views;

use std::collections::HashMap;
use std::convert::Infallible;
use std::net::{IpAddr, Ipv6Addr};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::TokioIo;
use openssl::ssl::{Ssl, SslAcceptor, SslFiletype, SslMethod};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_openssl::SslStream;

use self::routes::Desk;
use crate::agent::Host;
use crate::config::{Config, Owners, unusable};
use crate::listener::Listener;

const MAX_CLIENTS: usize = 256;
const MAX_CLIENTS_PER_NETWORK: usize = 32;
const MAX_REQUEST_BYTES: usize = 16 << 10;
const CLIENT_TIME: Duration = Duration::from_secs(15);
/// So a renewed certificate needs no reload.
const REREAD_EVERY: Duration = Duration::from_secs(60);

fn acceptor(owners: &Owners) -> Result<SslAcceptor> {
    let (certificate, key) =
        owners.certificate.as_ref().zip(owners.key.as_ref()).context("it has no certificate")?;
    let mut tls = SslAcceptor::mozilla_intermediate_v5(SslMethod::tls_server())?;
    tls.set_certificate_chain_file(&certificate.0).map_err(|e| unusable(&certificate.0, &e))?;
    let loaded =
        tls.set_private_key_file(&key.0, SslFiletype::PEM).and_then(|()| tls.check_private_key());
    loaded.map_err(|cause| unusable(&key.0, &cause))?;
    Ok(tls.build())
}

/// The last one that could be made stays in use.
#[derive(Default)]
struct Tls {
    acceptor: Option<SslAcceptor>,
    read: Option<(Arc<Config>, Instant)>,
}

impl Tls {
    fn follow(&mut self, config: &Arc<Config>) -> Result<()> {
        self.read.take_if(|(from, at)| !Arc::ptr_eq(from, config) || at.elapsed() > REREAD_EVERY);
        if self.read.is_none() && config.owners.listen.is_some() {
            self.acceptor = Some(acceptor(&config.owners).context("cannot serve owners")?);
            self.read = Some((Arc::clone(config), Instant::now()));
        }
        Ok(())
    }
}

/// Counts connections, so that one client cannot take every place.
#[derive(Default)]
struct Places(HashMap<IpAddr, Weak<()>>);

impl Places {
    fn take(&mut self, address: IpAddr) -> Option<Arc<()>> {
        let network = match address {
            IpAddr::V4(_) => address,
            IpAddr::V6(v6) => Ipv6Addr::from(v6.to_bits() >> 64 << 64).into(),
        };
        self.0.retain(|_, taken| taken.strong_count() > 0);
        let all: usize = self.0.values().map(Weak::strong_count).sum();
        let place = self.0.get(&network).and_then(Weak::upgrade).unwrap_or_default();
        self.0.insert(network, Arc::downgrade(&place));
        (all < MAX_CLIENTS && Arc::strong_count(&place) <= MAX_CLIENTS_PER_NETWORK).then_some(place)
    }
}

/// Follows the configuration, for ever.
pub async fn listen(host: Arc<Host>) {
    let desk = Arc::new(Desk::new(Arc::clone(&host)));
    let (mut listener, mut tls, mut places) =
        (Listener::default(), Tls::default(), Places::default());
    loop {
        let config = host.shared.config();
        let loaded = tls.follow(&config);
        let wanted = config.owners.listen.map(|listen| listen.0).filter(|_| tls.acceptor.is_some());
        host.shared.owners.note(loaded.and(listener.follow(wanted, "owners").await));
        let (Some((stream, peer)), Some(acceptor)) = (listener.accept().await, &tls.acceptor)
        else {
            continue;
        };
        let address = peer.ip().to_canonical();
        let Some(place) = places.take(address) else { continue };
        let served =
            timeout(CLIENT_TIME, serve(stream, acceptor.clone(), Arc::clone(&desk), address));
        tokio::spawn(async { (served.await, place) });
    }
}

async fn serve(
    stream: TcpStream,
    tls: SslAcceptor,
    desk: Arc<Desk>,
    address: IpAddr,
) -> Result<()> {
    let mut stream = SslStream::new(Ssl::new(tls.context())?, stream)?;
    Pin::new(&mut stream).accept().await?;
    let service = service_fn(|request: hyper::Request<_>| {
        let (desk, (head, _)) = (Arc::clone(&desk), request.into_parts());
        async move { Ok::<_, Infallible>(desk.answer(head, address).await) }
    });
    let mut server = http1::Builder::new();
    server.keep_alive(false).max_buf_size(MAX_REQUEST_BYTES);
    Ok(server.serve_connection(TokioIo::new(stream), service).await?)
}
