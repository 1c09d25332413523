//! A TCP listener that follows the configuration.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

const REVIEW_EVERY: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct Listener(Option<(SocketAddr, TcpListener)>);

impl Listener {
    pub async fn follow(&mut self, wanted: Option<SocketAddr>, what: &str) -> Result<()> {
        self.0.take_if(|(address, _)| Some(*address) != wanted);
        if let (Some(address), None) = (wanted, &self.0) {
            let bound = TcpListener::bind(address).await;
            self.0 = Some((
                address,
                bound.with_context(|| format!("cannot serve {what} on {address}"))?,
            ));
        }
        Ok(())
    }

    /// `None` when it is time to look at the configuration again.
    pub async fn accept(&self) -> Option<(TcpStream, SocketAddr)> {
        if let Some((_, listener)) = &self.0
            && let Ok(client) = timeout(REVIEW_EVERY, listener.accept()).await.ok()?
        {
            return Some(client);
        }
        sleep(REVIEW_EVERY).await;
        None
    }
}
