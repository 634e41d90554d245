//! Stores a job in its folder, and starts its master.

use std::path::{Path, PathBuf};
use std::{fs, io};

use sateen_checkpoint::{Checkpoint, Pending};
use sateen_cluster::{Launcher, NewRun};
use sateen_coord::trees;
use sateen_credentials::Token;
use sateen_job_folder::{Home, JobDir, write_versioned};
use sateen_machine::{at_path, remove_folder, write_atomically};
use sateen_model::Error;
use sateen_planner::Planner;
use sateen_spec::{StoredJob, var};
use sateen_status::Status;
use sateen_text::Problems;

use crate::{JobHandle, Prepared, staging};

impl Prepared {
    /// Starts the job, and returns once its master answers.
    pub async fn launch(&self, home: &Home, warn: impl Fn(String)) -> Result<JobHandle, Error> {
        let job = &self.stored.job;
        if home.path().to_str().is_none_or(|text| text.contains(':')) {
            let why = "must be UTF-8 without a colon, to go on the PATH";
            return Err(Error::bad_input(format!("{} {why}", var::HOME)));
        }
        let is_here = |folder: &&PathBuf| !sateen_cluster::is_distant(job, folder);
        if let Some(folder) = job.checkpoints.dir.as_ref().filter(is_here) {
            // Tests the folder before the training, rather than failing after it.
            Pending::begin(folder).map_err(|error| {
                let message = format!("checkpoints cannot be saved there: {error}");
                Error::bad_input(Problems::from(self.file.problem(&["checkpoint", "dir"], message)))
            })?;
        }

        let secrets = staging::read_secrets(&self.file).map_err(Error::bad_input)?;

        let dir = home.dir_for(&job.name);
        dir.create()?;
        let lock = sateen_cluster::lock_for_new_run(&dir, &warn).await?;
        // Gathered beside the last run's state, so that a bad archive does not destroy that state.
        let incoming = dir.root().join("incoming");
        remove_folder(&incoming).and_then(|()| fs::create_dir(&incoming))?;
        if let Err(problems) = staging::gather_files(&self.file, &incoming) {
            remove_folder(&incoming)?;
            return Err(Error::bad_input(problems));
        }
        let tokens = [Token::generate()?, Token::generate()?];
        let check = |copy: &Path| self.check_distant_resume(copy, &dir);
        let run = NewRun {
            file: &self.file,
            stored: &self.stored,
            dir: &dir,
            incoming: &incoming,
            tokens: &tokens,
            secrets: &secrets,
            distant_resume: self.distant_resume.as_ref().map(|it| (&*it.from, &check as _)),
            warn: &warn,
        };
        let launcher = sateen_cluster::open_launcher(&run)
            .await
            .inspect_err(|_| _ = remove_folder(&incoming))?;
        // Old trees remain only if the last run did not end in order, and are no reason to fail.
        trees::remove(&dir).await.unwrap_or_else(|error| warn(error.to_string()));
        self.store(&run, &*launcher)?;
        Ok(JobHandle { site: launcher.start(&run, lock).await?, dir: dir.clone() })
    }

    /// Checks a resume against `copy`, which has the cluster's checkpoints' manifests and plugins.
    fn check_distant_resume(
        &self,
        copy: &Path,
        dir: &JobDir,
    ) -> Result<(StoredJob, Vec<String>), Error> {
        let checkpoint = Checkpoint::open_for(copy, dir.name()).map_err(Error::bad_input)?;
        let prepared =
            Self::of(self.file.clone(), Some(&checkpoint).zip(self.distant_resume.as_ref()))?;
        // The checkpoint may have brought other plugins.
        prepared.store_plugins(dir)?;
        Ok((prepared.stored, prepared.notes))
    }

    fn store_plugins(&self, dir: &JobDir) -> io::Result<()> {
        self.plugins
            .iter()
            .try_for_each(|it| write_atomically(&dir.plugin_file(&it.digest()), it.bytes()))
    }

    /// Replaces the last run's state. The job file is written last, as it marks that a job exists.
    fn store(&self, run: &NewRun<'_>, launcher: &dyn Launcher) -> io::Result<()> {
        let (dir, [token, master_token]) = (run.dir, run.tokens);
        if dir.run().exists() {
            // Renamed first, so that files which cannot be removed do not block this run.
            let old = tempfile::Builder::new().prefix("old-").tempdir_in(dir.root())?.keep();
            fs::rename(dir.run(), &old).map_err(at_path(&old))?;
            let _ = remove_folder(&old);
        }
        for folder in [dir.bin(), dir.plugins()] {
            fs::create_dir_all(&folder).map_err(at_path(&folder))?;
        }
        self.store_plugins(dir)?;
        let nodes = launcher.furnish(run)?;
        token.write(&dir.token_file())?;
        master_token.write(&dir.master_token_file())?;

        let status = Planner::new(&self.stored.job, self.stored.shards, nodes).status(&self.stored);
        dir.set_status(&Status {
            store: trees::describe(dir, &self.stored.job.coordination).ok(),
            ..status
        })?;
        write_versioned(&dir.job_file(), &self.stored)
    }
}
