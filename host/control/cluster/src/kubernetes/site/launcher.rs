//! Starts a job on Kubernetes: creates its objects, and sends it to its master's pod.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use async_trait::async_trait;
use sateen_checkpoint::Checkpoint;
use sateen_job_folder::{JobDir, write_versioned};
use sateen_machine::remove_folder;
use sateen_model::{ContainerId, Error, Node};
use sateen_spec::{MASTER, SecretSource, StoredJob};
use sateen_status::JobState;
use sateen_text::Problems;
use tokio::time::{Instant, sleep};

use super::{KubernetesSite, POLL, RemoteState};
use crate::certificates::make_certificates;
use crate::kubernetes::agent::AgentLink;
use crate::kubernetes::layout;
use crate::kubernetes::objects::{JobObjects, MasterPod};
use crate::stage::pack;
use crate::{Launcher, Logs, NewRun, Site};

/// The size limits of the job's folder: by default, and when `cluster.upload` names its files.
const MAX_UNASKED_BYTES: u64 = 256 << 20;
const MAX_NAMED_BYTES: u64 = 16 << 30;
/// The time limit for the master's pod, whose node may first have to boot and pull a large image.
const POD_LIMIT: Duration = Duration::from_secs(600);
/// After this long, the user is told what the command is waiting for.
const QUIET: Duration = Duration::from_secs(15);
/// The time limit for the master to listen, once its pod has the job.
const MASTER_LIMIT: Duration = Duration::from_secs(60);

/// The launcher of a job that has passed the cluster's preflight checks.
pub(crate) struct KubernetesLauncher(JobObjects);

impl KubernetesLauncher {
    /// Runs the preflight checks, and packs the files in `incoming`. Changes nothing else.
    pub(crate) async fn prepare(run: &NewRun<'_>) -> Result<Self, Error> {
        let NewRun { stored: StoredJob { job, .. }, dir, incoming, warn, .. } = run;
        let objects = JobObjects::survey(job).await.map_err(|error| match error.is_refusal() {
            true => Error::bad_input(error),
            false => Error::failed(error),
        })?;
        if !objects.deployment.sees_nodes {
            warn("you may not give the master a ClusterRole to list nodes, so the scheduler places pods alone".into());
        }
        let place = |archive: PathBuf| incoming.join(archive.file_name().unwrap_or_default());
        let groups = incoming.join(JobDir::GROUP_FILES);
        for group in job.groups.iter().filter(|group| !group.files.is_empty()) {
            let archive = place(layout::files_archive(dir, &group.name));
            pack(&groups.join(&group.name), &[PathBuf::new()], |_| false, u64::MAX, &archive)?;
        }
        remove_folder(&groups)?;
        pack_folder(run, &place(layout::folder_archive(dir))).map_err(|error| {
            let why = format!("the job's folder cannot be sent: {error}; `cluster.upload` names what the pods need");
            Error::bad_input(Problems::from(run.file.problem(&["cluster", "upload"], why)))
        })?;
        Ok(Self(objects))
    }
}

#[async_trait(?Send)]
impl Launcher for KubernetesLauncher {
    fn furnish(&self, run: &NewRun<'_>) -> io::Result<Vec<Node>> {
        fs::rename(run.incoming, run.dir.archives()).map(|()| Vec::new())
    }

    /// If the master never answers, the job is removed from the cluster again.
    async fn start(
        mut self: Box<Self>,
        run: &NewRun<'_>,
        lock: File,
    ) -> Result<Box<dyn Site>, Error> {
        let (NewRun { stored, dir, tokens, secrets, warn, .. }, certificates) =
            (run, make_certificates(run.dir)?);
        let path = KubernetesSite::start_lock(dir);
        let starting = File::create(&path).and_then(|it| it.lock().map(|()| it));
        let starting = starting.map_err(sateen_machine::at_path(&path))?;
        // Written first, so that `sateen stop` finds the job even if this command dies.
        write_versioned(&dir.deployment_file(), &self.0.deployment)?;
        let created = self.0.create(&stored.job, tokens, &certificates, secrets).await;
        let site = KubernetesSite::new(self.0, dir)?;
        let start = async {
            created?;
            write_versioned(&dir.deployment_file(), &site.objects.deployment)?;
            // Other commands can now show the job, or stop it.
            drop(lock);
            let link = site.await_pod(stored.job.launch_timeout, warn).await?;
            site.send_job(&link, run).await?;
            drop(starting);
            site.await_master().await
        };
        let outcome = start.await;
        remove_folder(&dir.archives())?;
        if let Err(error) = outcome {
            let mut status = site.recorded_status(None).await?;
            status.give_up(JobState::Failed, Some(error.to_string()));
            dir.set_status(&status)?;
            site.remove().await.unwrap_or_else(|error| warn(error.to_string()));
            return Err(error);
        }
        Ok(Box::new(site))
    }
}

/// Packs the job's folder without secrets, which go separately, or checkpoints, which are unused.
fn pack_folder(NewRun { stored, dir, .. }: &NewRun<'_>, archive: &Path) -> io::Result<()> {
    let (StoredJob { job, resume, .. }, everything) = (stored, [PathBuf::new()]);
    let named = job.kubernetes.as_ref().and_then(|it| it.upload.as_deref());
    let secrets = job
        .secrets
        .values()
        .filter_map(|it| if let SecretSource::File(path) = it { Some(&**path) } else { None });
    let private =
        secrets.chain(job.checkpoints.dir.as_deref()).chain(resume.as_deref()).chain([dir.home()]);
    let private = Vec::from_iter(private.filter_map(|path| path.canonicalize().ok()));
    let left_out = |path: &Path| {
        let is_hidden =
            path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
        (is_hidden && named.is_none())
            || path.canonicalize().is_ok_and(|real| private.contains(&real))
    };
    let most = if named.is_some() { MAX_NAMED_BYTES } else { MAX_UNASKED_BYTES };
    pack(&job.folder, named.unwrap_or(&everything), left_out, most, archive)
}

impl KubernetesSite {
    /// `pull_limit` is how long after its first failure the image may still be pulled.
    async fn await_pod(
        &self,
        pull_limit: Duration,
        warn: &dyn Fn(String),
    ) -> Result<AgentLink, Error> {
        let (began, mut told, mut unpulled) = (Instant::now(), String::new(), None);
        let failed = |why: &str| Error::failed(format!("the master cannot be started: {why}"));
        loop {
            let why = match self
                .objects
                .master_pod()
                .await
                .unwrap_or_else(|it| MasterPod::Coming(it.to_string()))
            {
                MasterPod::Running => match self.look().await {
                    Ok((link, _)) => return Ok(link),
                    Err(error) => error.to_string(),
                },
                MasterPod::Coming(why) => why,
                MasterPod::Unpulled(why)
                    if unpulled.get_or_insert_with(Instant::now).elapsed() < pull_limit =>
                {
                    why
                }
                MasterPod::Unpulled(why) | MasterPod::Stuck(why) => return Err(failed(&why)),
                MasterPod::Gone => return Err(failed("the job was deleted from the cluster")),
            };
            if began.elapsed() > POD_LIMIT {
                return Err(failed(&format!("after {POD_LIMIT:?}, {why}")));
            }
            if began.elapsed() > QUIET && why != told {
                warn(format!("waiting for the master: {why}"));
                told = why;
            }
            sleep(POLL).await;
        }
    }

    async fn send_job(&self, link: &AgentLink, run: &NewRun<'_>) -> Result<(), Error> {
        let (dir, theirs, mut stored) = (&self.dir, &self.theirs, run.stored.clone());
        let scratch = tempfile::tempdir_in(dir.root())?;
        if let Some((folder, check)) = run.distant_resume {
            // The servers check the shards as they load them.
            let copy = scratch.path().join("checkpoints");
            fs::create_dir(&copy)?;
            for name in link.list(folder).await?.keys().filter(|name| name.iter().count() <= 2) {
                if !name.file_name().is_some_and(|it| Checkpoint::is_bulk(&it.to_string_lossy())) {
                    link.fetch(&folder.join(name), &copy.join(name)).await?;
                }
            }
            let shown =
                |text: String| text.replace(&*copy.to_string_lossy(), &folder.to_string_lossy());
            let (resumed, notes) =
                check(&copy).map_err(|it| Error::BadInput(shown(it.to_string())))?;
            let resume = resumed.resume.as_ref().map(|it| shown(it.display().to_string()).into());
            stored = StoredJob { resume, ..resumed };
            notes.into_iter().map(shown).for_each(run.warn);
        } else if let Some(own) = stored.resume.as_mut() {
            let copy = theirs.run().join("resume");
            link.send_folder(own, &copy).await?;
            *own = copy;
        }
        link.send_folder(&dir.plugins(), &theirs.plugins()).await?;
        link.send_folder(&dir.archives(), &theirs.archives()).await?;
        link.send(&dir.status_file(), &theirs.status_file()).await?;
        link.send(&dir.deployment_file(), &theirs.deployment_file()).await?;

        stored.job.folder = layout::FOLDER.into();
        stored.job.checkpoints.dir = Some(self.checkpoints()?);
        let file = scratch.path().join("job");
        write_versioned(&file, &stored)?;
        Ok(link.send(&file, &theirs.job_file()).await?)
    }

    async fn await_master(&self) -> Result<(), Error> {
        let began = Instant::now();
        let is_there = async |state| match state {
            RemoteState::Lost(why) => Err(Error::failed(why)),
            RemoteState::Supervised(_, reported) if reported.address.is_some() => Ok(Some(true)),
            RemoteState::Ended(_) => Ok(Some(true)),
            _ => Ok((began.elapsed() > MASTER_LIMIT).then_some(false)),
        };
        if self.until(is_there).await? {
            return Ok(());
        }
        let (is_master, mut last) = (|id: &ContainerId| id.group == MASTER, String::new());
        self.refresh(&is_master).await?;
        Logs::new(&self.dir, is_master).read_new(|_, line| {
            line.text.strip_prefix("error: ").into_iter().for_each(|why| last = format!(": {why}"));
            Ok(())
        })?;
        Err(Error::failed(format!("the master did not listen within {MASTER_LIMIT:?}{last}")))
    }
}
