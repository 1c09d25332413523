//! The connection through which the agent follows libvirt's domains.

use std::sync::Arc;
use std::sync::mpsc::{Receiver, Sender, channel};

use parking_lot::Mutex;
use uuid::Uuid;
use xfilter_guest::Error;
use xfilter_guest::libvirt::Libvirt;

pub enum News {
    /// Anything may have changed. The sender, if there is one, hears when that has been seen to.
    All(Option<Sender<()>>),
    Changed(Uuid),
}

pub struct Link {
    /// With its URI, or why there is none.
    line: Mutex<Result<(String, Arc<Libvirt>), String>>,
    news: Sender<News>,
}

impl Link {
    pub fn new() -> (Self, Receiver<News>) {
        let (news, inbox) = channel();
        (Self { line: Mutex::new(Err("it has not answered yet".into())), news }, inbox)
    }

    pub fn tell(&self, news: News) {
        let _ = self.news.send(news);
    }

    /// Never waits.
    pub fn connection(&self, wanted: &str) -> Result<Arc<Libvirt>, Error> {
        match &*self.line.lock() {
            Ok((uri, libvirt)) if uri == wanted && libvirt.is_alive() => Ok(Arc::clone(libvirt)),
            Ok(_) => Err(Error::Libvirt("it has gone, or does not answer".into())),
            Err(why) => Err(Error::Libvirt(why.clone())),
        }
    }

    /// Waits for as long as a daemon hangs.
    pub fn connect(&self, uri: &str) -> Result<Arc<Libvirt>, Error> {
        if let Ok(libvirt) = self.connection(uri) {
            return Ok(libvirt);
        }
        let news = self.news.clone();
        let opened = Libvirt::connect(uri).and_then(|libvirt| {
            libvirt.watch(move |uuid| drop(news.send(News::Changed(uuid))))?;
            Ok(Arc::new(libvirt))
        });
        let line = opened.as_ref().map(|libvirt| (uri.into(), Arc::clone(libvirt)));
        // Closing talks to the daemon, so it happens once the lock is free.
        let _old = std::mem::replace(&mut *self.line.lock(), line.map_err(ToString::to_string));
        opened.inspect(|_| self.tell(News::All(None)))
    }
}
