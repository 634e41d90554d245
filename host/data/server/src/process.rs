//! What all threads of the process share.

use std::num::NonZero;
use std::path::Path;
use std::sync::Arc;
use std::thread;

use anyhow::Context;
use rayon::{ThreadPool, ThreadPoolBuilder};
use rustix::process::{Resource, getrlimit};
use sateen_credentials::Credentials;
use sateen_job_folder::JobDir;
use sateen_model::{ServerId, Sharding};
use sateen_service::Shared;
use sateen_storage::ShardStore;
use sateen_wire::Tickets;
use tokio::sync::SetOnce;

use crate::load::Load;
use crate::memory::Memory;
use crate::optimizers::Optimizers;

/// The open files of a serving thread's runtime, and the least that a server needs beside them.
const FILES_A_THREAD: u64 = 4;
const OTHER_FILES: u64 = 64;

pub(crate) struct Process {
    pub(crate) shared: Arc<Shared>,
    pub(crate) dir: JobDir,
    pub(crate) credentials: Credentials,
    pub(crate) tickets: Tickets,
    pub(crate) is_tcp_only: bool,
    /// The threads that help a serving thread with a large step, and that restore shards.
    pub(crate) helpers: ThreadPool,
    pub(crate) optimizers: Optimizers,
    /// Why this server cannot run the job's optimizers.
    pub(crate) unfit: SetOnce<String>,
    pub(crate) memory: Memory,
    pub(crate) load: Load,
}

impl Process {
    pub(crate) fn new(dir: &JobDir, id: ServerId, sateen: &Path) -> anyhow::Result<Arc<Self>> {
        let stored = dir.stored_job()?;
        let (job, sharding) = (&stored.job, Sharding::new(stored.shards));
        let (servers, sharding) =
            job.servers.as_ref().zip(sharding).context("the job has no servers")?;
        let cpus = thread::available_parallelism().map_or(1, NonZero::get);
        let threads = servers.threads.map_or(cpus.min(sharding.count()), |it| it as usize);
        check_open_files(threads)?;
        let memory = Memory::new(&servers.needs);
        let store = ShardStore::new(id, job.mode, job.seed, sharding, memory.host.most_bytes);
        let helpers = ThreadPoolBuilder::new().num_threads(threads);
        Ok(Arc::new(Self {
            shared: Shared::new(store, threads),
            dir: dir.clone(),
            credentials: dir.credentials()?,
            tickets: Tickets::default(),
            helpers: helpers.thread_name(|number| format!("helper-{number}")).build()?,
            optimizers: Optimizers::new(dir, sateen)?,
            is_tcp_only: servers.is_tcp_only,
            unfit: SetOnce::new(),
            memory,
            load: Load::new(threads, cpus),
        }))
    }
}

fn check_open_files(threads: usize) -> anyhow::Result<()> {
    let needed = threads as u64 * FILES_A_THREAD + OTHER_FILES;
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    anyhow::ensure!(
        needed <= limit,
        "{threads} threads need {needed} open files, and the limit is {limit}; lower \
         `servers.threads`, or raise the limit with `ulimit -n`"
    );
    Ok(())
}
