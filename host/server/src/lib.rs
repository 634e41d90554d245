//! The parameter-server process: one thread speaks RPC and runs the step barrier, and a pool works
//! on the shards.

mod optimizers;
mod save;
mod service;
mod shards;
mod steps;

use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result};
use sateen_model::ServerId;
use sateen_spec::JobDir;
use sateen_wire::{Listener, MasterStub, serve_server};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use service::Service;

/// Serves until SIGINT or SIGTERM. `sateen` is this binary.
pub fn run(dir: &JobDir, id: ServerId, sateen: &Path) -> Result<()> {
    sateen_wire::block_on(async {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::select! {
            served = serve(dir, id, sateen) => served?,
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
        tracing::info!("stopped");
        Ok(())
    })?
}

async fn serve(dir: &JobDir, id: ServerId, sateen: &Path) -> Result<()> {
    let stored = dir.stored_job()?;
    let service = Service::start(dir, &stored, id, sateen).await?;

    // Only now, with plugins compiled and shards restored, may anyone learn of this server.
    let listener = Listener::bind(dir.token()?)?;
    let publish = async { MasterStub::connect(dir).await?.publish(id, listener.address()).await };
    timeout(stored.job.timeout, publish).await?.context("cannot publish the server's address")?;
    tracing::info!("serving on {}", listener.address());
    serve_server(listener, Rc::new(service)).await;
    Ok(())
}
