//! The parameter-server process: its threads, its plugins and its files. `sateen_service` decides
//! what happens with each call.
//!
//! The first thread accepts all connections and serves the master's. Each of the others serves some
//! of the trainers' and the peers'.

mod host;
mod load;
mod memory;
mod meter;
mod optimizers;
mod process;
mod save;
mod service;
mod shadow;
mod tuning;

use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result, anyhow};
use rustix::process::Signal;
use sateen_job_folder::JobDir;
use sateen_model::{Error, ServerId};
use sateen_service::Server;
use sateen_wire::{Handed, Listener, ServingThread, StopSignals, serve_handed, serve_server};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, oneshot};
use tokio::task::spawn_local;

use host::Thread;
use process::Process;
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
    let process = Process::new(dir, id, sateen)?;
    let (ended, mut any_ended) = mpsc::unbounded_channel();
    let mut threads = Vec::new();
    for number in 0..process.shared.workers.len() {
        let ((thread, handed), process) = (ServingThread::channel(), process.clone());
        // A thread that has panicked would leave its connections unanswered for ever.
        let ended = SendOnDrop(ended.clone());
        thread::Builder::new().name(format!("serving-{number}")).spawn(move || {
            let _ended = ended;
            sateen_wire::block_on(serve_bulk(process, number, handed))
        })?;
        threads.push(thread);
    }
    let server = Server::controlling(&process.shared, Thread::new(&process));
    let listener = Listener::bind(process.credentials.clone())?;
    let listener = if process.is_tcp_only { listener } else { listener.with_shared_memory() };
    let (address, (failed, failure)) = (listener.address().to_owned(), oneshot::channel());
    thread::Builder::new().spawn(move || failed.send(announce(&address)))?;
    tokio::select! {
        () = serve_server(listener, threads, Rc::new(Service(server))) => Ok(()),
        why = process.unfit.wait() => Err(anyhow!("cannot load an optimizer: {why}")),
        _ = any_ended.recv() => Err(anyhow!("a serving thread has ended")),
        Ok(error) = failure => Err(error).context("cannot announce the server"),
    }
}

async fn serve_bulk(process: Arc<Process>, number: usize, handed: Handed) {
    spawn_local(sateen_wire::stay_awake());
    let server = Server::serving(&process.shared, Thread::new(&process), number);
    serve_handed(handed, Rc::new(Service(server))).await;
}

struct SendOnDrop(mpsc::UnboundedSender<()>);

impl Drop for SendOnDrop {
    fn drop(&mut self) {
        let _ = self.0.send(());
    }
}
