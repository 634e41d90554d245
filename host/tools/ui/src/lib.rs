//! The dashboard, the HTTP routes and the Prometheus metrics of one job.
//!
//! The dashboard is a client of the job, as any command is. So a master never parses HTTP, and the
//! page outlasts a master and the job itself.

mod access;
mod answer;
mod assets;
mod curves;
mod metrics;
mod routes;
mod watch;

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use sateen_credentials::Token;
use sateen_job_folder::JobDir;
use sateen_model::Error;
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use access::Access;
use routes::Routes;
use watch::Watch;

/// Further connections wait until one has closed.
const MAX_CONNECTIONS: usize = 256;
const MAX_HEAD_BYTES: usize = 64 << 10;
/// The time limit for a request's head, for its body, and for an idle connection.
const REQUEST_LIMIT: Duration = Duration::from_secs(10);
/// A connection's lifetime, in case its peer stops reading. A command that is cut off still runs.
const CONNECTION_LIMIT: Duration = Duration::from_secs(3600);
/// The pause after a failed `accept`, as when no more files can be opened.
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

pub struct Dashboard {
    listener: TcpListener,
    routes: Rc<Routes>,
}

impl Dashboard {
    pub async fn bind(address: SocketAddr, token: Token, dir: JobDir) -> Result<Self, Error> {
        let watch = Watch::open(dir).await?;
        let listener = TcpListener::bind(address).await;
        let listener =
            listener.map_err(|why| Error::failed(format!("cannot listen on {address}: {why}")))?;
        let access = Access { token: token.text(), is_local: address.ip().is_loopback() };
        Ok(Self { listener, routes: Rc::new(Routes { access, watch }) })
    }

    /// The page's URL, with the token.
    pub fn url(&self) -> io::Result<String> {
        Ok(format!("http://{}/?token={}", self.listener.local_addr()?, self.routes.access.token))
    }

    pub async fn serve(self) -> Infallible {
        let places = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        loop {
            let place = places.clone().acquire_owned().await;
            let Ok((stream, _)) = self.listener.accept().await else {
                sleep(ACCEPT_PAUSE).await;
                continue;
            };
            let routes = self.routes.clone();
            spawn_local(async move {
                let answer = |request| async { Ok::<_, Infallible>(routes.answer(request).await) };
                let connection = http1::Builder::new()
                    .timer(TokioTimer::new())
                    .header_read_timeout(REQUEST_LIMIT)
                    .max_buf_size(MAX_HEAD_BYTES)
                    .serve_connection(TokioIo::new(stream), service_fn(answer));
                // Errors are dropped, since only the connection's peer could be told of them.
                drop((timeout(CONNECTION_LIMIT, connection).await, place));
            });
        }
    }
}
