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
use std::{panic, thread};

use anyhow::{Context, Result, anyhow};
use rustix::process::Signal;
use sateen_job_folder::JobDir;
use sateen_model::{Error, ServerId};
use sateen_service::Server;
use sateen_wire::{Handed, Listener, ServingThread, StopSignals, serve_handed, serve_server};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use tokio::task::{LocalSet, spawn_local};

use host::Thread;
use process::Process;
use service::Service;

type Announce = dyn FnOnce(&str) -> Error + Send;

/// Serves until SIGINT or SIGTERM. `sateen` is the path of this binary. `announce` runs on its own
/// thread with the server's address, and returns only if it fails.
pub fn run(dir: &JobDir, id: ServerId, sateen: &Path, announce: Box<Announce>) -> Result<()> {
    // A task that has panicked may have left a shard half changed, which must never be served.
    let report = panic::take_hook();
    panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    sateen_wire::block_on(async {
        let mut signals = StopSignals::catch()?;
        // Catch SIGXFSZ, so that a limit on file size fails a save and does not kill the server.
        let _too_large = signal(SignalKind::from_raw(Signal::XFSZ.as_raw()))?;
        let process = Process::new(dir, id, sateen)?;
        let server = Server::controlling(&process.shared, Thread::new(&process));
        let stopped = async {
            signals.next().await;
            server.see_followers_off().await;
        };
        tokio::select! {
            served = serve(process, server.clone(), announce) => served?,
            () = stopped, if std::env::var_os(sateen_spec::var::STAYS).is_none() => {}
        }
        tracing::info!("stopped");
        Ok(())
    })?
}

async fn serve(
    process: Arc<Process>,
    server: Rc<Server<Thread>>,
    announce: Box<Announce>,
) -> Result<()> {
    let mut threads = Vec::new();
    for number in 0..process.shared.workers.len() {
        let ((thread, handed), process) = (ServingThread::channel(), process.clone());
        let runtime = sateen_wire::new_runtime()?;
        let serve = move || LocalSet::new().block_on(&runtime, serve_bulk(process, number, handed));
        thread::Builder::new().name(format!("serving-{number}")).spawn(serve)?;
        threads.push(thread);
    }
    let listener =
        Listener::bind(process.credentials.clone())?.with_tickets(process.tickets.clone());
    let listener = if process.is_tcp_only { listener } else { listener.with_shared_memory() };
    let (address, (failed, failure)) = (listener.address().to_owned(), oneshot::channel());
    thread::Builder::new().spawn(move || failed.send(announce(&address)))?;
    tokio::select! {
        () = serve_server(listener, threads, Rc::new(Service(server))) => Ok(()),
        why = process.unfit.wait() => Err(anyhow!("cannot load an optimizer: {why}")),
        Ok(error) = failure => Err(error).context("cannot announce the server"),
    }
}

async fn serve_bulk(process: Arc<Process>, number: usize, handed: Handed) {
    spawn_local(sateen_wire::stay_awake());
    let server = Server::serving(&process.shared, Thread::new(&process), number);
    spawn_local(async move { process.load.watch(number).await });
    serve_handed(handed, Rc::new(Service(server))).await;
}
