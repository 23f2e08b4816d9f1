//! Connecting a process to the FIFOs, the file or the logging program that containerd names.

use crate::logger::Logger;
use crate::util::failed;
use containerd_shim::protos::events::task::TaskIO;
use containerd_shim::{Error, Result};
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::termios::Winsize;
use std::fs::File;
use std::io::{self, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// How long containerd's client may take to open its end of a FIFO.
const OPEN_TIMEOUT: Duration = Duration::from_secs(30);
/// How long the client may take to read the last output.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(2);

/// The ends of the streams that `cloison` gets.
pub struct ChildStreams {
    pub input: Stdio,
    pub output: Stdio,
    pub errors: Stdio,
    pub console_socket: Option<PathBuf>,
}

/// The ends of the streams that the shim keeps.
#[derive(Default)]
pub struct Streams {
    /// Keeps the input from ending when a client detaches.
    input_writer: Option<File>,
    master: Option<File>,
    /// The threads that finish once all output has arrived: a terminal's relay, and a logger's reaper.
    drains: Vec<JoinHandle<()>>,
}

fn open(path: &str, flags: OFlags) -> rustix::io::Result<File> {
    let file = rustix::fs::open(path, flags | OFlags::NONBLOCK | OFlags::CLOEXEC, Mode::empty())?;
    rustix::fs::fcntl_setfl(&file, OFlags::empty())?;
    Ok(file.into())
}

fn open_output(address: &str) -> Result<Option<File>> {
    let file = match address.split_once("://").unwrap_or(("fifo", address)) {
        (_, "") => return Ok(None),
        ("fifo", path) => open_fifo(path),
        ("file", path) => (Path::new(path).parent().map_or(Ok(()), std::fs::create_dir_all))
            .and_then(|()| File::options().append(true).create(true).open(path)),
        (scheme, _) => return Err(Error::InvalidArgument(format!("{scheme}:// logs are not supported"))),
    };
    file.map(Some).map_err(failed(format!("open {address}")))
}

/// Opens a FIFO for output. It is opened for reading too, so that no write fails while containerd restarts.
fn open_fifo(path: &str) -> io::Result<File> {
    let started = Instant::now();
    loop {
        // What a short process wrote would be lost if the client came after it.
        match open(path, OFlags::WRONLY) {
            Err(Errno::NXIO) if started.elapsed() < OPEN_TIMEOUT => std::thread::sleep(POLL_INTERVAL),
            writer => return Ok(writer.and_then(|_writer| open(path, OFlags::RDWR))?),
        }
    }
}

fn relay(mut from: File, mut to: impl Write + Send + 'static) -> JoinHandle<()> {
    std::thread::spawn(move || {
        let mut buffer = [0; 16 << 10];
        while let Ok(count @ 1..) = from.read(&mut buffer)
            && to.write_all(&buffer[..count]).is_ok()
        {}
    })
}

fn receive_master(listener: &UnixListener) -> io::Result<File> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let (mut control, mut name) = (RecvAncillaryBuffer::new(&mut space), [0; 64]);
    let name = &mut [IoSliceMut::new(&mut name)];
    rustix::net::recvmsg(listener.accept()?.0, name, &mut control, RecvFlags::CMSG_CLOEXEC)?;
    let Some(RecvAncillaryMessage::ScmRights(mut fds)) = control.drain().next() else {
        return Err(Errno::PROTO.into());
    };
    Ok(fds.next().ok_or(Errno::PROTO)?.into())
}

impl Streams {
    /// `launch` makes the process. `name` is for a socket in the bundle, which is the current directory. A logger is
    /// told the id and the namespace.
    pub fn connect<T>(
        &mut self,
        io: &TaskIO,
        name: &str,
        [id, namespace]: [&str; 2],
        launch: impl FnOnce(ChildStreams) -> Result<T>,
    ) -> Result<T> {
        let open_input = |access| {
            let file = (!io.stdin.is_empty()).then(|| open(&io.stdin, access));
            file.transpose().map_err(failed(format!("open {}", io.stdin)))
        };
        let input = open_input(OFlags::RDONLY)?;
        let (output, errors) = match io.stdout.strip_prefix("binary://") {
            Some(address) => {
                let Logger { output, errors, exit } = Logger::start(address, id, namespace)?;
                self.drains.push(exit);
                (Some(output), Some(errors))
            }
            None if io.terminal => (open_output(&io.stdout)?, None),
            None => (open_output(&io.stdout)?, open_output(&io.stderr)?),
        };
        self.input_writer = open_input(OFlags::WRONLY)?;
        let end = |file: Option<File>| file.map_or(Stdio::null(), Stdio::from);
        if !io.terminal {
            return launch(ChildStreams {
                input: end(input),
                output: end(output),
                errors: end(errors),
                console_socket: None,
            });
        }
        // Relative, since the bundle's path may be too long for a socket.
        let path = PathBuf::from(format!("{name}.console"));
        let listener = UnixListener::bind(&path).map_err(failed("listen for the terminal"))?;
        let (console_socket, null) = (Some(path.clone()), Stdio::null);
        let launched = launch(ChildStreams { input: null(), output: null(), errors: null(), console_socket });
        let _ = std::fs::remove_file(path);
        let launched = launched?;
        self.relay_terminal(&listener, input, output).map_err(failed("receive the terminal"))?;
        Ok(launched)
    }

    fn relay_terminal(
        &mut self,
        listener: &UnixListener,
        input: Option<File>,
        output: Option<File>,
    ) -> io::Result<()> {
        let master = receive_master(listener)?;
        if let Some(input) = input {
            relay(input, master.try_clone()?);
        }
        self.drains.push(match output {
            Some(output) => relay(master.try_clone()?, output),
            None => relay(master.try_clone()?, io::sink()),
        });
        self.master = Some(master);
        Ok(())
    }

    pub fn close_input(&mut self) {
        self.input_writer = None;
    }

    pub fn resize(&self, rows: u32, columns: u32) -> Result<()> {
        let size = Winsize { ws_row: rows as u16, ws_col: columns as u16, ws_xpixel: 0, ws_ypixel: 0 };
        let resize = |master| rustix::termios::tcsetwinsize(master, size);
        self.master.iter().try_for_each(resize).map_err(failed("resize the terminal"))
    }

    /// Waits for the last output to be relayed. The process must have exited.
    pub fn finish(self) {
        let started = Instant::now();
        while self.drains.iter().any(|drain| !drain.is_finished()) && started.elapsed() < DRAIN_TIMEOUT {
            std::thread::sleep(POLL_INTERVAL);
        }
    }
}
