//! The parameter-server process: one thread speaks RPC and keeps the roster, and a pool works on
//! the shards. `sateen_storage` makes the decisions; this crate carries messages and waits.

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
use sateen_job_folder::JobDir;
use sateen_model::{Error, ServerId};
use sateen_wire::{Listener, StopSignals, serve_server};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;

use service::Service;

type Announce = dyn FnOnce(&str) -> Error + Send;

/// Serves until SIGINT or SIGTERM. `sateen` is the path of this binary. `announce` runs on its own
/// thread with the server's address, and returns only if it fails.
pub fn run(dir: &JobDir, id: ServerId, sateen: &Path, announce: Box<Announce>) -> Result<()> {
    sateen_wire::block_on(async {
        let mut signals = StopSignals::catch()?;
        // Catch SIGXFSZ, so that a limit on file size fails a save and does not kill the server.
        let _too_large = signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;
        tokio::select! {
            served = serve(dir, id, sateen, announce) => served?,
            () = signals.next() => {}
        }
        tracing::info!("stopped");
        Ok(())
    })?
}

async fn serve(dir: &JobDir, id: ServerId, sateen: &Path, announce: Box<Announce>) -> Result<()> {
    let service = Rc::new(Service::start(dir, id, sateen)?);
    let listener = Listener::bind(dir.credentials()?)?;
    let (address, (failed, failure)) = (listener.address().to_owned(), oneshot::channel());
    thread::Builder::new().spawn(move || failed.send(announce(&address)))?;
    tokio::task::spawn_local(sateen_wire::stay_awake());
    tokio::select! {
        () = serve_server(listener, service.clone()) => Ok(()),
        error = service.run() => Err(error),
        Ok(error) = failure => Err(error).context("cannot announce the server"),
    }
}
