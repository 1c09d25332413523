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
use xfilter_inspector::printable;

use crate::Error;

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

    pub fn execute(&mut self, command: &str, arguments: &Value) -> Result<Value, Error> {
        let request = format!("{}\n", json!({"execute": command, "arguments": arguments}));
        self.stream
            .get_mut()
            .write_all(request.as_bytes())
            .map_err(|cause| failure(&self.path, cause))?;
        // Events come in between, and a guest can cause them without end.
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            let mut message = self.receive()?;
            if let Some(result) = message.get_mut("return") {
                return Ok(result.take());
            }
            if let Some(error) = message.get("error") {
                return Err(Error::Monitor(printable(
                    error["desc"].as_str().unwrap_or(command).as_bytes(),
                )));
            }
        }
        Err(Error::Busy(self.path.clone()))
    }

    /// QMP has no commands for the memory map and the registers; the human monitor does.
    pub fn human(&mut self, command: &str) -> Result<String, Error> {
        let reply = self.execute("human-monitor-command", &json!({"command-line": command}))?;
        Ok(reply.as_str().unwrap_or_default().to_owned())
    }
}

fn failure(path: &Path, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => Error::Busy(path.to_owned()),
        _ => Error::Unreachable { path: path.to_owned(), cause },
    }
}
