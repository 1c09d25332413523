//! The agent's one connection to libvirt.

use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex};

use uuid::Uuid;
use xfilter_guest::Error;
use xfilter_guest::libvirt::Libvirt;

use super::lock;

pub enum News {
    /// Anything may have happened while there was no connection.
    Connected,
    Changed(Uuid),
}

enum Line {
    Up { uri: String, libvirt: Arc<Libvirt> },
    Down(String),
}

pub struct Link {
    line: Mutex<Line>,
    news: Sender<News>,
}

impl Link {
    pub fn new() -> (Self, Receiver<News>) {
        let (news, inbox) = channel();
        (Self { line: Mutex::new(Line::Down("not connected yet".into())), news }, inbox)
    }

    /// Never waits.
    pub fn connection(&self) -> Result<Arc<Libvirt>, Error> {
        match &*lock(&self.line) {
            Line::Up { libvirt, .. } => Ok(Arc::clone(libvirt)),
            Line::Down(why) => Err(Error::Libvirt(why.clone())),
        }
    }

    pub fn connect(&self, wanted: &str) -> Result<Arc<Libvirt>, Error> {
        if let Line::Up { uri, libvirt } = &*lock(&self.line)
            && uri == wanted
            && libvirt.is_alive()
        {
            return Ok(Arc::clone(libvirt));
        }
        let news = self.news.clone();
        let opened = Libvirt::connect(wanted).and_then(|libvirt| {
            libvirt.watch(move |uuid| drop(news.send(News::Changed(uuid))))?;
            Ok(Arc::new(libvirt))
        });
        let line = match &opened {
            Ok(libvirt) => Line::Up { uri: wanted.into(), libvirt: Arc::clone(libvirt) },
            Err(error) => Line::Down(error.to_string()),
        };
        // Closing talks to the daemon, so it happens once the lock is free.
        let _old = std::mem::replace(&mut *lock(&self.line), line);
        opened.inspect(|_| drop(self.news.send(News::Connected)))
    }
}
