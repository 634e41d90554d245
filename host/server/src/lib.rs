//! The parameter-server process: one thread speaks RPC and keeps the roster, and a pool works on the
//! shards. What to do is decided in `sateen_params`; this carries the messages, and does the waiting.

mod bulk;
mod memory;
mod meter;
mod optimizers;
mod peers;
mod pool;
mod save;
mod service;
mod shadow;
mod state;
mod steps;
mod tuning;

use std::path::Path;
use std::rc::Rc;
use std::thread;

use anyhow::{Context, Result};
use rustix::process::Signal;
use sateen_client::{Event, Job};
use sateen_model::{Levels, ServerId};
use sateen_spec::{JobDir, SERVERS};
use sateen_wire::{Listener, serve_server};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use service::Service;

/// Serves until SIGINT or SIGTERM. `sateen` is this binary.
pub fn run(
    dir: &JobDir,
    id: ServerId,
    sateen: &Path,
    set_levels: impl Fn(&Levels) + Send + 'static,
) -> Result<()> {
    sateen_wire::block_on(async {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        // So that a limit on the size of files fails a save, and does not kill the server.
        let _too_large = signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;
        tokio::select! {
            served = serve(dir, id, sateen, set_levels) => served?,
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        tracing::info!("stopped");
        Ok(())
    })?
}

async fn serve(
    dir: &JobDir,
    id: ServerId,
    sateen: &Path,
    set_levels: impl Fn(&Levels) + Send + 'static,
) -> Result<()> {
    let service = Rc::new(Service::start(dir, id, sateen)?);
    let listener = Listener::bind(dir.credentials()?)?;
    let (address, (failed, failure)) = (listener.address().to_owned(), oneshot::channel());
    thread::Builder::new().spawn(move || failed.send(take_part(&address, set_levels)))?;
    tokio::task::spawn_local(sateen_wire::stay_awake());
    tokio::select! {
        () = serve_server(listener, service.clone()) => Ok(()),
        error = service.run() => Err(error),
        Ok(error) = failure => Err(error).context("cannot announce the server"),
    }
}

/// Does what any container that uses the client does. It returns only if it cannot begin to,
/// because serving does not depend on the master.
fn take_part(address: &str, set_levels: impl Fn(&Levels)) -> sateen_client::Error {
    let joined = Job::connect().and_then(|job| Ok((job.announce(SERVERS, address)?, job)));
    let (_announcement, job) = match joined {
        Ok(joined) => joined,
        Err(error) => return error,
    };
    tracing::info!("serving on {address}");
    let follow = || {
        let mut events = job.events()?;
        set_levels(events.log_levels());
        loop {
            if let Event::LogLevels(levels) = events.wait()? {
                set_levels(&levels);
            }
        }
    };
    let Err::<std::convert::Infallible, sateen_client::Error>(error) = follow();
    tracing::debug!("no longer following the log levels: {error}");
    loop {
        thread::park();
    }
}
