//! Picks the engine that runs a job. Other crates ask only whether a job is local.

use std::fs::File;
use std::io;
use std::path::Path;

use sateen_job_folder::JobDir;
use sateen_model::Error;
use sateen_spec::{Job, VOLUME};

use crate::kubernetes::site::KubernetesSite;
use crate::kubernetes::site::launcher::KubernetesLauncher;
use crate::kubernetes::{self, Kubernetes};
use crate::local::site::LocalSite;
use crate::site::Result;
use crate::{Cluster, Launcher, Local, NewRun, Site};

/// Opens the job's cluster for a master that listens at `address`.
pub async fn open_cluster(dir: &JobDir, job: &Job, address: &str) -> io::Result<Box<dyn Cluster>> {
    Ok(match job.kubernetes {
        Some(_) => Box::new(Kubernetes::open(dir, job, address).await?),
        None => Box::new(Local::of(dir)?),
    })
}

/// Opens the job where it runs. One that has left Kubernetes is opened as a finished local job.
pub async fn open_site(dir: &JobDir) -> Result<Box<dyn Site>> {
    // Waits for any `sateen run` that is setting the job up. If locking fails, the worst case is
    // that a starting job is shown without a master.
    if let Ok(lock) = File::open(dir.lock_file())
        && !dir.deployment_file().exists()
    {
        let _ = lock.lock_shared();
    }
    Ok(match KubernetesSite::open(dir).await? {
        Some(site) => Box::new(site),
        None => Box::new(LocalSite::of(dir)?),
    })
}

/// Takes the job's lock for a new run. Fails if the previous run is still going.
pub async fn lock_for_new_run(dir: &JobDir, warn: &dyn Fn(String)) -> Result<File> {
    let running = |how: &str| {
        let name = dir.name();
        Err(Error::bad_input(format!(
            "the job `{name}` is running{how}; end it with `sateen stop {name}`"
        )))
    };
    if let Some(site) = KubernetesSite::open(dir).await?
        && !site.goes_on().await?
    {
        site.collect(warn).await?;
    }
    if dir.deployment_file().exists() {
        return running("");
    }
    let (lock, local) = (dir.lock()?, Local::of(dir)?);
    match () {
        () if dir.deployment_file().exists() || local.has_master() => running(""),
        () if !local.running().is_empty() => running(" without supervision"),
        () => Ok(lock),
    }
}

/// Checks that the cluster will accept the run, without touching the previous run's state.
pub async fn open_launcher(run: &NewRun<'_>) -> Result<Box<dyn Launcher>> {
    Ok(match run.file.job.kubernetes {
        Some(_) => Box::new(KubernetesLauncher::prepare(run).await?),
        None => Box::new(LocalSite::prepare(run).await?),
    })
}

/// Whether only the job's cluster has `path`, and not the user's machine.
pub fn is_distant(job: &Job, path: &Path) -> bool {
    job.kubernetes.is_some() && path.starts_with(VOLUME)
}

/// A warning about cluster settings that are allowed, but probably a mistake.
pub fn warning(job: &Job) -> Option<String> {
    let fragile =
        "without `cluster.volume`, the job and its checkpoints are lost with the master's pod";
    job.kubernetes.as_ref()?.volume.is_none().then(|| fragile.into())
}

/// The manifests that starting the job would create in its cluster.
pub fn preview(job: &Job) -> Result<serde_json::Value> {
    let only = r#"only a job with `cluster.kind = "kubernetes"` has manifests; `sateen check` validates any"#;
    job.kubernetes.as_ref().map(|_| kubernetes::preview(job)).ok_or_else(|| Error::bad_input(only))
}
