//! QEMU's monitor on a socket.
//!
//! It serves one client at a time, and Proxmox's daemons wait only seconds for theirs. So each command
//! has a connection of its own, and none is open while guest RAM is searched.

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
    path: PathBuf,
    /// QEMU's process id.
    pub pid: i32,
}

impl Qmp {
    pub fn find(path: &Path) -> Result<Self, Error> {
        Connection::open(path).map(|connection| Self { path: path.into(), pid: connection.pid })
    }
}

impl Monitor for Qmp {
    fn execute(&mut self, command: &str, arguments: &Value) -> Result<Value, Error> {
        let mut connection = Connection::open(&self.path)?;
        if connection.pid != self.pid {
            return Err(Error::Gone);
        }
        connection.execute("qmp_capabilities", &json!({}))?;
        connection.execute(command, arguments)
    }
}

struct Connection<'a> {
    stream: BufReader<UnixStream>,
    path: &'a Path,
    pid: i32,
}

impl<'a> Connection<'a> {
    fn open(path: &'a Path) -> Result<Self, Error> {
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
            Ok(Self { stream: BufReader::new(stream), path, pid })
        };
        let mut connection = open().map_err(|cause| failure(path, cause))?;
        connection.await_message(|it| it.get("QMP").is_some())?;
        Ok(connection)
    }

    /// Events come in between, and a guest can cause them without end. So may the reply to a client
    /// that has given up.
    fn await_message(&mut self, is_it: impl Fn(&Value) -> bool) -> Result<Value, Error> {
        let deadline = Instant::now() + PATIENCE;
        while Instant::now() < deadline {
            let message = self.receive()?;
            if is_it(&message) {
                return Ok(message);
            }
        }
        Err(Error::Busy(self.path.into()))
    }

    fn receive(&mut self) -> Result<Value, Error> {
        let mut line = Vec::new();
        match self.stream.by_ref().take(MAX_REPLY_BYTES).read_until(b'\n', &mut line) {
            Ok(0) => Err(failure(self.path, io::ErrorKind::UnexpectedEof.into())),
            Ok(_) => serde_json::from_slice(&line)
                .map_err(|_| Error::Monitor("it does not speak QMP".into())),
            Err(cause) => Err(failure(self.path, cause)),
        }
    }

    fn execute(&mut self, command: &str, arguments: &Value) -> Result<Value, Error> {
        let id = format!("xfilter {command}");
        let request =
            format!("{}\n", json!({"execute": command, "arguments": arguments, "id": id}));
        let sent = self.stream.get_mut().write_all(request.as_bytes());
        sent.map_err(|cause| failure(self.path, cause))?;
        outcome(self.await_message(|it| it["id"] == id)?, command)
    }
}

fn failure(path: &Path, cause: io::Error) -> Error {
    match cause.kind() {
        io::ErrorKind::WouldBlock | io::ErrorKind::TimedOut => Error::Busy(path.to_owned()),
        _ => Error::Unreachable { path: path.to_owned(), cause },
    }
}

#[test]
fn the_socket_is_free_between_commands_and_anothers_reply_is_passed_over() {
    let path = std::env::temp_dir().join(format!("xfilter-qmp-{}", std::process::id()));
    let listener = std::os::unix::net::UnixListener::bind(&path).unwrap();
    // One client at a time, as QEMU does.
    std::thread::spawn(move || {
        for mut client in listener.incoming().flatten() {
            let _ = writeln!(client, "{}", json!({"QMP": {}}));
            for line in BufReader::new(&client).lines().map_while(Result::ok) {
                let request: Value = serde_json::from_str(&line).unwrap();
                let own = json!({"return": request["execute"], "id": request["id"]});
                let _ = writeln!(&client, "{}\n{own}", json!({"return": "stale", "id": "7:1"}));
            }
        }
    });
    let [mut ours, mut theirs] = [(); 2].map(|()| Qmp::find(&path).unwrap());
    for command in ["query-status", "query-uuid"] {
        for client in [&mut ours, &mut theirs] {
            assert_eq!(client.execute(command, &json!({})).unwrap(), command);
        }
    }
    std::fs::remove_file(path).unwrap();
}
