//! Starts a job on Kubernetes: creates its objects, and sends it to its master's pod.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sateen_cluster::kubernetes::{Outside, Whereabouts, make_certificates};
use sateen_cluster::pod::{Link, layout};
use sateen_cluster::{pack, remove_folder};
use sateen_model::ContainerId;
use sateen_params::checkpoint::Checkpoint;
use sateen_spec::{JobDir, MASTER, Problems, SecretSource, StoredJob, Token, write_versioned};
use tokio::time::{Instant, sleep};

use super::{POLL, Remote, Standing};
use crate::{Control, Error, JobState, Prepared, Resume, staging};

/// Of a job's folder that is sent because nothing else was said, and of what is named.
const MAX_UNASKED_BYTES: u64 = 256 << 20;
const MAX_NAMED_BYTES: u64 = 16 << 30;
/// For the master's pod, whose node may first have to be started and to pull a large image.
const POD_LIMIT: Duration = Duration::from_secs(600);
/// After this, the user is told what it waits for.
const QUIET: Duration = Duration::from_secs(15);
/// For the master to answer in it.
const MASTER_LIMIT: Duration = Duration::from_secs(60);

/// A job that the cluster is known to take.
pub(crate) struct Departure(Outside);

impl Departure {
    /// It turns the files that are gathered in `incoming` into archives, and changes nothing else.
    pub(crate) async fn prepare(
        prepared: &Prepared,
        dir: &JobDir,
        incoming: &Path,
        warn: &dyn Fn(String),
    ) -> Result<Self, Error> {
        let job = &prepared.stored.job;
        let outside = Outside::survey(job).await.map_err(|error| match error.is_refusal() {
            true => Error::bad_input(error),
            false => Error::failed(error),
        })?;
        if !outside.deployment.sees_nodes {
            warn("you may not give the master a ClusterRole to list nodes, so placement sees one node, `any`".into());
        }
        let place = |archive: PathBuf| incoming.join(archive.file_name().unwrap_or_default());
        let groups = incoming.join(staging::GROUPS);
        for group in job.groups.iter().filter(|group| !group.files.is_empty()) {
            let archive = place(layout::files_archive(dir, &group.name));
            pack(&groups.join(&group.name), &[PathBuf::new()], |_| false, u64::MAX, &archive)?;
        }
        remove_folder(&groups)?;
        pack_folder(prepared, dir, &place(layout::folder_archive(dir))).map_err(|error| {
            let why = format!("the job's folder cannot be sent: {error}; `cluster.upload` names what the pods need");
            Error::bad_input(Problems::from(prepared.file.problem(&["cluster", "upload"], why)))
        })?;
        Ok(Self(outside))
    }

    /// Returns once the master answers. A job that does not get so far is removed again.
    pub(crate) async fn set_out(
        mut self,
        prepared: Prepared,
        (mut control, lock): (Control, File),
        tokens: &[Token; 2],
        secrets: &[(String, Vec<u8>)],
        sateen: &Path,
        warn: impl Fn(String),
    ) -> Result<Control, Error> {
        let (dir, certificates) = (&control.dir, make_certificates()?);
        certificates.write(&dir.certificates())?;
        let path = Remote::start_lock(dir);
        let starting = File::create(&path).and_then(|it| it.lock().map(|()| it));
        let starting = starting.map_err(sateen_spec::at_path(&path))?;
        // Before anything is created, so that `sateen stop` finds it whatever becomes of this command.
        write_versioned(&dir.deployment_file(), &self.0.deployment)?;
        let created = self.0.create(&prepared.stored.job, tokens, &certificates, secrets).await;
        let remote = Remote::new(self.0, dir)?;
        let start = async {
            created?;
            write_versioned(&dir.deployment_file(), &remote.outside.deployment)?;
            // Other commands can now show the job, or stop it.
            drop(lock);
            let link = remote.await_pod(&warn).await?;
            remote.send_job(&link, prepared, sateen, &warn).await?;
            drop(starting);
            remote.await_master(&control).await
        };
        let outcome = start.await;
        remove_folder(&dir.archives())?;
        if let Err(error) = outcome {
            let mut status = remote.recorded_status(None).await?;
            status.give_up(JobState::Failed, Some(error.to_string()));
            write_versioned(&dir.status_file(), &status)?;
            remote.remove().await.unwrap_or_else(|error| warn(error.to_string()));
            return Err(error);
        }
        control.remote = Some(remote);
        Ok(control)
    }
}

/// Secrets reach containers another way, and checkpoints are of no use to them.
fn pack_folder(prepared: &Prepared, dir: &JobDir, archive: &Path) -> io::Result<()> {
    let (StoredJob { job, resume, .. }, everything) = (&prepared.stored, [PathBuf::new()]);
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

impl Remote {
    async fn await_pod(&self, warn: &dyn Fn(String)) -> Result<Link, Error> {
        let (began, mut told) = (Instant::now(), String::new());
        let failed = |why: &str| Error::failed(format!("the master cannot be started: {why}"));
        loop {
            let why = match self
                .outside
                .whereabouts()
                .await
                .unwrap_or_else(|it| Whereabouts::Coming(it.to_string()))
            {
                Whereabouts::Running => match self.look().await {
                    Ok((link, _)) => return Ok(link),
                    Err(error) => error.to_string(),
                },
                Whereabouts::Coming(why) => why,
                Whereabouts::Stuck(why) => return Err(failed(&why)),
                Whereabouts::Gone => return Err(failed("the job was deleted from the cluster")),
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

    async fn send_job(
        &self,
        link: &Link,
        mut prepared: Prepared,
        sateen: &Path,
        warn: &dyn Fn(String),
    ) -> Result<(), Error> {
        let (dir, theirs, scratch) =
            (&self.dir, &self.theirs, tempfile::tempdir_in(self.dir.root())?);
        if let Some(resume) = prepared.distant_resume.take() {
            prepared = self.check_resume(link, prepared, &resume, scratch.path(), sateen).await?;
            // The checkpoint may have brought others.
            prepared.store_plugins(dir)?;
            prepared.notes.drain(..).for_each(warn);
        } else if let Some(own) = prepared.stored.resume.as_mut() {
            let copy = theirs.run().join("resume");
            link.send_folder(own, &copy).await?;
            *own = copy;
        }
        link.send_folder(&dir.plugins(), &theirs.plugins()).await?;
        link.send_folder(&dir.archives(), &theirs.archives()).await?;
        link.send(&dir.status_file(), &theirs.status_file()).await?;
        link.send(&dir.deployment_file(), &theirs.deployment_file()).await?;

        let mut stored = prepared.stored;
        stored.job.folder = layout::FOLDER.into();
        stored.job.checkpoints.dir = Some(self.checkpoints()?);
        let file = scratch.path().join("job");
        write_versioned(&file, &stored)?;
        Ok(link.send(&file, &theirs.job_file()).await?)
    }

    /// Checks the job against a checkpoint on the volume, whose shards the servers check as they load them.
    async fn check_resume(
        &self,
        link: &Link,
        prepared: Prepared,
        resume: &Resume,
        scratch: &Path,
        sateen: &Path,
    ) -> Result<Prepared, Error> {
        let (folder, copy) = (&resume.from, scratch.join("checkpoints"));
        fs::create_dir(&copy)?;
        for name in link.list(folder).await?.keys().filter(|name| name.iter().count() <= 2) {
            if !name.file_name().is_some_and(|it| Checkpoint::is_bulk(&it.to_string_lossy())) {
                link.fetch(&folder.join(name), &copy.join(name)).await?;
            }
        }
        let shown =
            |text: String| text.replace(&*copy.to_string_lossy(), &folder.to_string_lossy());
        let refused = |error: &dyn std::error::Error| Error::BadInput(shown(error.to_string()));
        let checkpoint =
            Checkpoint::open_for(&copy, &prepared.stored.job.name).map_err(|it| refused(&it))?;
        let mut prepared = Prepared::of(prepared.file, Some((&checkpoint, resume)), sateen)
            .map_err(|it| refused(&it))?;
        prepared.stored.resume = Some(shown(checkpoint.path().to_string_lossy().into()).into());
        prepared.notes = prepared.notes.into_iter().map(shown).collect();
        Ok(prepared)
    }

    async fn await_master(&self, control: &Control) -> Result<(), Error> {
        let began = Instant::now();
        let is_there = async |standing| match standing {
            Standing::Lost(why) => Err(Error::failed(why)),
            Standing::Supervised(_, outlook) if outlook.address.is_some() => Ok(Some(true)),
            Standing::Ended(_) => Ok(Some(true)),
            _ => Ok((began.elapsed() > MASTER_LIMIT).then_some(false)),
        };
        if self.until(is_there).await? {
            return Ok(());
        }
        let (is_master, mut last) = (|id: &ContainerId| id.group == MASTER, String::new());
        self.refresh(&is_master).await?;
        control.logs(is_master).read_new(|_, line| {
            line.text.strip_prefix("error: ").into_iter().for_each(|why| last = format!(": {why}"));
            Ok(())
        })?;
        Err(Error::failed(format!("the master did not listen within {MASTER_LIMIT:?}{last}")))
    }
}
