//! The parameter-server process: one thread speaks RPC and runs the step barrier, and a pool works
//! on the shards.

mod optimizers;
mod save;
mod service;
mod shards;
mod steps;

use std::convert::Infallible;
use std::path::Path;
use std::rc::Rc;

use anyhow::{Context, Result};
use sateen_model::{ContainerId, Levels, ServerId};
use sateen_spec::{JobDir, SERVERS};
use sateen_wire::{CallError, Caller, Listener, MasterStub, Seen, serve_server};
use tokio::signal::unix::{SignalKind, signal};
use tokio::time::timeout;

use service::Service;

/// Serves until SIGINT or SIGTERM. `sateen` is this binary.
pub fn run(dir: &JobDir, id: ServerId, sateen: &Path, set_levels: impl Fn(&Levels)) -> Result<()> {
    sateen_wire::block_on(async {
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut terminate = signal(SignalKind::terminate())?;
        tokio::select! {
            served = serve(dir, id, sateen) => served?,
            () = follow_levels(dir, id, set_levels) => {}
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

/// Never returns, because serving does not depend on the master.
async fn follow_levels(dir: &JobDir, id: ServerId, set_levels: impl Fn(&Levels)) {
    let follow = async {
        let master = MasterStub::connect(dir).await?;
        let launch = master.join(Some((SERVERS, id.0))).await?.launch;
        let caller = Caller { id: ContainerId::new(SERVERS, id.0), launch };
        let mut seen = Seen::default();
        loop {
            let conditions = master.listen(&caller, &seen).await?.conditions;
            set_levels(&conditions.levels);
            seen.conditions = Some(conditions);
        }
    };
    let Err::<Infallible, CallError>(error) = follow.await;
    tracing::debug!("no longer following the log levels: {error}");
    std::future::pending().await
}
