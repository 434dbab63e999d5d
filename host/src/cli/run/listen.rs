//! `run --listen`: four read-only routes.
//!
//! Each connection has a thread and a deadline, and a newcomer displaces the oldest when there
//! are too many. So clients that dawdle can keep nobody out.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use hotbay::{Code, Error, Host, Result, Status};

const MOST_CONNECTIONS: usize = 128;
const MOST_REQUEST_BYTES: usize = 16 << 10;
/// For the whole of one exchange.
const PATIENCE: Duration = Duration::from_secs(10);
const TEXT: &str = "text/plain; charset=utf-8";

pub fn bind(address: &str) -> Result<(TcpListener, SocketAddr)> {
    let bound =
        TcpListener::bind(address).and_then(|listener| Ok((listener.local_addr()?, listener)));
    bound.map(|(address, listener)| (listener, address)).map_err(|error| {
        let help = if error.kind() == io::ErrorKind::InvalidInput {
            crate::USAGE
        } else {
            "choose an address of this machine and a free port"
        };
        Error::new(Code::UNAVAILABLE, format!("cannot listen on {address}: {error}"), help)
    })
}

/// Serves until the process ends, and says "stopping" once the host is gone.
pub fn start(listener: TcpListener, host: &Arc<Host>) -> Result<()> {
    let host = Arc::downgrade(host);
    thread::Builder::new()
        .spawn(move || accept(&listener, &host))
        .map(drop)
        .map_err(crate::no_thread)
}

fn accept(listener: &TcpListener, host: &Weak<Host>) {
    let mut open = VecDeque::<Weak<TcpStream>>::new();
    for connection in listener.incoming() {
        let Ok(connection) = connection.map(Arc::new) else {
            // Most likely the process is out of descriptors for the moment.
            thread::sleep(Duration::from_millis(50));
            continue;
        };
        open.retain(|earlier| earlier.strong_count() > 0);
        if open.len() == MOST_CONNECTIONS
            && let Some(oldest) = open.pop_front().and_then(|oldest| oldest.upgrade())
        {
            let _ = oldest.shutdown(Shutdown::Both);
        }
        open.push_back(Arc::downgrade(&connection));
        let host = host.clone();
        // A client that fails, or that no thread can be had for, has only itself to tell.
        let _ = thread::Builder::new()
            .name("hotbay-http".to_owned())
            .spawn(move || serve(Timed(&connection, Instant::now() + PATIENCE), &host));
    }
}

/// A connection on which every read and write ends by one deadline.
struct Timed<'a>(&'a TcpStream, Instant);

impl Timed<'_> {
    fn time_left(&self) -> io::Result<Option<Duration>> {
        self.1
            .checked_duration_since(Instant::now())
            .map(Some)
            .ok_or(io::ErrorKind::TimedOut.into())
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.set_read_timeout(self.time_left()?)?;
        self.0.read(bytes)
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.0.set_write_timeout(self.time_left()?)?;
        self.0.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

fn serve(mut connection: Timed, host: &Weak<Host>) -> io::Result<()> {
    let (mut bytes, mut len) = (vec![0; MOST_REQUEST_BYTES], 0);
    let ((status, content_type, body), is_head) = loop {
        let read = connection.read(&mut bytes[len..])?;
        len += read;
        let mut headers = [httparse::EMPTY_HEADER; 100];
        let mut request = httparse::Request::new(&mut headers);
        match (request.parse(&bytes[..len]), request.method, request.path) {
            (Ok(httparse::Status::Complete(_)), Some(method), Some(path)) => {
                break (route(method, path, host), method == "HEAD");
            }
            (Ok(httparse::Status::Partial), ..) if read > 0 => {}
            _ => break (("400 Bad Request", TEXT, "bad request\n".to_owned()), false),
        }
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: {content_type}\r\nContent-Length: {}\r\nAllow: GET, HEAD\r\nConnection: close\r\n\r\n",
        body.len()
    );
    connection.write_all((head + if is_head { "" } else { &body }).as_bytes())?;
    // Closing with bytes unread would reset the connection, and could lose the answer.
    connection.0.shutdown(Shutdown::Write)?;
    io::copy(&mut connection.take(1 << 20), &mut io::sink()).map(drop)
}

fn route(method: &str, target: &str, host: &Weak<Host>) -> (&'static str, &'static str, String) {
    const OK: &str = "200 OK";
    let unavailable = |reason: &str| ("503 Service Unavailable", TEXT, format!("{reason}\n"));
    let Some(host) = host.upgrade() else { return unavailable("stopping") };
    match target.split('?').next().unwrap_or_default() {
        _ if method != "GET" && method != "HEAD" => {
            ("405 Method Not Allowed", TEXT, "read-only\n".to_owned())
        }
        "/metrics" => (OK, Status::PROMETHEUS_CONTENT_TYPE, host.status().to_prometheus()),
        "/status" => (OK, "application/json", format!("{:#}\n", serde_json::json!(host.status()))),
        "/healthz" if !host.is_live() => unavailable("a device is lost; restart the process"),
        "/readyz" if !host.is_ready() => unavailable("no device that the policy allows works"),
        "/healthz" | "/readyz" => (OK, TEXT, "ok\n".to_owned()),
        _ => ("404 Not Found", TEXT, "try /metrics, /healthz, /readyz or /status\n".to_owned()),
    }
}
