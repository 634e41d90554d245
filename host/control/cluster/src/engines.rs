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
use crate::slurm::site::SlurmSite;
use crate::slurm::{self, Slurm};
use crate::{Cluster, Launcher, Local, NewRun, Site};

/// Opens the job's cluster for a master that listens at `address`.
pub async fn open_cluster(dir: &JobDir, job: &Job, address: &str) -> io::Result<Box<dyn Cluster>> {
    Ok(match (&job.kubernetes, &job.slurm) {
        (Some(_), _) => Box::new(Kubernetes::open(dir, job, address).await?),
        (_, Some(_)) => Box::new(Slurm::open(dir, job).await?),
        _ => Box::new(Local::of(dir)?),
    })
}

/// Opens the job where it runs. One that has left its cluster is opened as a finished local job.
pub async fn open_site(dir: &JobDir) -> Result<Box<dyn Site>> {
    // Waits for any `sateen run` that is setting the job up. If locking fails, the worst case is
    // that a starting job is shown without a master.
    if let Ok(lock) = File::open(dir.lock_file())
        && !dir.deployment_file().exists()
    {
        let _ = lock.lock_shared();
    }
    Ok(open_in_cluster(dir).await?.unwrap_or(Box::new(LocalSite::of(dir)?)))
}

/// `None` if nothing of the job is in a cluster.
async fn open_in_cluster(dir: &JobDir) -> Result<Option<Box<dyn Site>>> {
    Ok(match SlurmSite::open(dir)? {
        Some(site) => Some(Box::new(site)),
        None => KubernetesSite::open(dir).await?.map(|site| Box::new(site) as _),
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
    let is_in_cluster = || dir.deployment_file().exists() || slurm::Submission::exists(dir);
    if let Some(site) = open_in_cluster(dir).await?
        && !site.goes_on().await?
    {
        site.collect(warn).await?;
    }
    if is_in_cluster() {
        return running("");
    }
    let (lock, local) = (dir.lock()?, Local::of(dir)?);
    match () {
        () if is_in_cluster() || local.has_master() => running(""),
        () if !local.running().is_empty() => running(" without supervision"),
        () => Ok(lock),
    }
}

/// Checks that the cluster will accept the run, without touching the previous run's state.
pub async fn open_launcher(run: &NewRun<'_>) -> Result<Box<dyn Launcher>> {
    Ok(match (&run.file.job.kubernetes, &run.file.job.slurm) {
        (Some(_), _) => Box::new(KubernetesLauncher::prepare(run).await?),
        (_, Some(_)) => Box::new(SlurmSite::prepare(run).await?),
        _ => Box::new(LocalSite::prepare(run).await?),
    })
}

/// Whether only the job's cluster has `path`, and not the user's machine.
pub fn is_distant(job: &Job, path: &Path) -> bool {
    job.kubernetes.is_some() && path.starts_with(VOLUME)
}

/// What starting the job would ask of its cluster: manifests, or the arguments of `sbatch`.
pub fn preview(job: &Job) -> Result<serde_json::Value> {
    match (&job.kubernetes, &job.slurm) {
        (Some(_), _) => Ok(kubernetes::preview(job)),
        (_, Some(_)) => Ok(slurm::preview(job)),
        _ => Err(Error::bad_input(
            "without a `cluster.kind`, a job asks nothing of a cluster; `sateen check` validates any job",
        )),
    }
}
