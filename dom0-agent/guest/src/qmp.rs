//! A short conversation with QEMU's monitor. It serves one client at a time, so none is kept open.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use nix::sys::socket::{
    AddressFamily, SockFlag, SockType, UnixAddr, connect, getsockopt, socket, sockopt,
};
use serde_json::{Value, json};

use crate::Error;
use crate::monitor::{Monitor, outcome};

const PATIENCE: Duration = Duration::from_secs(3);
const MAX_REPLY_BYTES: u64 = 16 << 20;

pub(crate) struct Qmp {
    stream: BufReader<UnixStream>,
    path: PathBuf,
    /// QEMU's process id.
    pub pid: i32,
}

impl Qmp {
    pub fn connect(path: &Path) -> Result<Self, Error> {
        let open = || {
            let stream = UnixStream::from(socket(
                AddressFamily::Unix,
                SockType::Stream,
                SockFlag::SOCK_CLOEXEC,
                None,
            )?);
            // Set first, because connecting to a socket with a full queue waits too.
            stream.set_write_timeout(Some(PATIENCE))?;
            stream.set_read_timeout(Some(PATIENCE))?;
            connect(stream.as_raw_fd(), &UnixAddr::new(path)?)?;
            let pid = getsockopt(&stream, sockopt::PeerCredentials)?.pid();
            Ok(Self { stream: BufReader::new(stream), path: path.to_owned(), pid })
        };
        let mut qmp = open().map_err(|cause| failure(path, cause))?;
        if qmp.receive()?.get("QMP").is_none() {
            return Err(Error::Monitor("no QMP greeting".into()));
        }
        qmp.execute("qmp_capabilities", &json!({}))?;
        Ok(qmp)
    }

    fn receive(&mut self) -> Result<Value, Error> {
        let mut line = Vec::new();
        match self.stream.by_ref().take(MAX_REPLY_BYTES).read_until(b'\n', &mut line) {
            Ok(0) => Err(failure(&self.path, io::ErrorKind::UnexpectedEof.into())),
            Ok(_) => serde_json::from_slice(&line)
                .map_err(|_| Error::Monitor("it does not speak QMP".into())),
            Err(cause) => Err(failure(&self.path, cause)),
        }
    }
}

impl Monitor for Qmp {
    fn execute(&mut self, command: &str, arguments: &Value) -> Result<Value, Error> {
        let request = format!("{}\n", json!({"execute": command, "arguments": arguments}));
        self.stream
            .get_mut()
            .write_all(request.as_bytes())
            .map_err(|cause| failure(&self.path, cause))?;
        // Events come in between, and a guest can cause them without end.
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            if let Some(result) = outcome(self.receive()?, command) {
                return result;
            }
        }
        Err(Error::Busy(self.path.clone()))
    }
}

fn failure(path: &Path, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => Error::Busy(path.to_owned()),
        _ => Error::Unreachable { path: path.to_owned(), cause },
    }
}
