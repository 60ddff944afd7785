//! Serves `GET /metrics` with hyper, one request on each connection.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use hyper::body::Incoming;
use hyper::header::{ALLOW, CONTENT_TYPE};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use prometheus_client::encoding::prometheus_text;
use rustix::net::{Shutdown, shutdown};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::{self, JoinHandle, LocalSet};
use tokio::{runtime, time};

/// Bounds the memory of answers that lie unread. A further connection replaces an old one.
const MAX_CONNECTIONS: usize = 32;
const MAX_CONNECTION_TIME: Duration = Duration::from_secs(30);
const MAX_REQUEST_BYTES: usize = 8192;

/// How long to leave the listener alone after it has failed, instead of spinning on it.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

/// Answers with what `scrape` returns, for ever.
pub fn serve(
    listener: std::net::TcpListener,
    scrape: impl FnMut() -> String + 'static,
) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let runtime = runtime::Builder::new_current_thread().enable_all().build()?;
    let scraper = Rc::new(RefCell::new(Scraper { scrape: Box::new(scrape), latest: None }));
    LocalSet::new().block_on(&runtime, async {
        let listener = TcpListener::from_std(listener)?;
        let mut connections = VecDeque::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                time::sleep(ACCEPT_PAUSE).await;
                continue;
            };
            make_room(&mut connections);
            connections.push_back(Connection::start(stream, Rc::clone(&scraper)));
            // Each connection gets its turn before a burst of later ones can replace it.
            task::yield_now().await;
        }
    })
}

/// Lets requests that arrive together share one scrape.
struct Scraper {
    scrape: Box<dyn FnMut() -> String>,
    /// When the latest scrape began, and its text.
    latest: Option<(Instant, String)>,
}

impl Scraper {
    /// The text of a scrape that began after `asked`.
    fn text(&mut self, asked: Instant) -> String {
        self.latest.take_if(|(began, _)| *began <= asked);
        self.latest.get_or_insert_with(|| (Instant::now(), (self.scrape)())).1.clone()
    }
}

struct Connection {
    task: JoinHandle<()>,
    is_being_answered: Rc<Cell<bool>>,
}

impl Connection {
    fn start(stream: TcpStream, scraper: Rc<RefCell<Scraper>>) -> Self {
        let is_being_answered = Rc::new(Cell::new(false));
        let flag = Rc::clone(&is_being_answered);
        let task = task::spawn_local(async move {
            let _ = time::timeout(MAX_CONNECTION_TIME, converse(stream, &scraper, &flag)).await;
        });
        Self { task, is_being_answered }
    }
}

/// Drops one of the older half if need be, and by preference one that is not being answered.
fn make_room(connections: &mut VecDeque<Connection>) {
    connections.retain(|connection| !connection.task.is_finished());
    if connections.len() == MAX_CONNECTIONS {
        let mut older = connections.iter().take(MAX_CONNECTIONS / 2);
        let position = older.position(|it| !it.is_being_answered.get()).unwrap_or(0);
        connections[position].task.abort();
        connections.remove(position);
    }
}

async fn converse(
    mut stream: TcpStream,
    scraper: &RefCell<Scraper>,
    is_being_answered: &Cell<bool>,
) -> io::Result<()> {
    let service = service_fn(|request| {
        is_being_answered.set(true);
        answer(request, scraper)
    });
    let mut http = http1::Builder::new();
    http.keep_alive(false).half_close(true).title_case_headers(true);
    http.max_header_size(MAX_REQUEST_BYTES);
    // After a malformed request this fails, but has sent the status that says so.
    let _ = http.serve_connection(TokioIo::new(&mut stream), service).await;
    is_being_answered.set(false);

    // Closing with input unread would reset the connection, and lose the answer's end.
    shutdown(&stream, Shutdown::Write)?;
    loop {
        stream.readable().await?;
        match stream.try_read(&mut [0; MAX_REQUEST_BYTES]) {
            Ok(0) => return Ok(()),
            Err(cause) if cause.kind() != io::ErrorKind::WouldBlock => return Err(cause),
            _ => task::yield_now().await,
        }
    }
}

async fn answer(
    request: Request<Incoming>,
    scraper: &RefCell<Scraper>,
) -> hyper::http::Result<Response<String>> {
    let response = Response::builder().header(CONTENT_TYPE, prometheus_text::CONTENT_TYPE);
    let refusal = match (request.method(), request.uri().path()) {
        (&Method::GET | &Method::HEAD, "/metrics") => {
            let asked = Instant::now();
            // A scrape blocks this thread, so the other requests that are here note their time
            // first.
            task::yield_now().await;
            return response.body(scraper.borrow_mut().text(asked));
        }
        (&Method::GET | &Method::HEAD, _) => StatusCode::NOT_FOUND,
        _ => StatusCode::METHOD_NOT_ALLOWED,
    };
    let response = response.status(refusal).header(ALLOW, "GET, HEAD");
    response.body("The metrics are at GET /metrics.\n".into())
}
