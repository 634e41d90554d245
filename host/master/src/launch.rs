//! Stores a job in its folder, and starts its master.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::Path;
use std::time::Duration;

use sateen_cluster::{Cluster, Launch, remove_folder};
use sateen_model::Node;
use sateen_params::checkpoint::Pending;
use sateen_spec::{
    Home, JobDir, Problems, SecretSource, Token, at_path, var, write_atomically, write_versioned,
};
use tokio::time::{sleep, timeout};

use crate::control::master_id;
use crate::master::bare_status;
use crate::planner::Planner;
use crate::{Control, Error, MASTER_COMMAND, Prepared, staging};

/// A master listens within milliseconds, unless the machine is starved.
const LISTEN_LIMIT: Duration = Duration::from_secs(60);

impl Prepared {
    /// Starts the job, and returns once its master answers. `sateen` is this binary.
    pub async fn launch(self, home: &Home, sateen: &Path) -> Result<Control, Error> {
        let job = &self.stored.job;
        let home_text =
            home.path().to_str().filter(|text| !text.contains(':')).ok_or_else(|| {
                Error::bad_input(format!(
                    "{} must be UTF-8 without a colon, to go on the PATH",
                    var::HOME
                ))
            })?;
        if let Some(folder) = &job.checkpoints.dir {
            // Better to learn now than after the training.
            Pending::begin(folder).map_err(|error| {
                let message = format!("checkpoints cannot be saved there: {error}");
                Error::bad_input(Problems::from(self.file.problem(&["checkpoint", "dir"], message)))
            })?;
        }

        let secrets = staging::read_secrets(&self.file).map_err(Error::bad_input)?;

        let dir = home.dir_for(&job.name);
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(dir.root())
            .map_err(at_path(dir.root()))?;
        let lock = File::create(dir.lock_file()).map_err(at_path(&dir.lock_file()))?;
        lock.lock()?;
        let control = Control::new(dir.clone(), sateen);
        if !control.cluster.running().is_empty() {
            let name = &job.name;
            return Err(Error::bad_input(format!(
                "the job `{name}` is running; end it with `sateen stop {name}`"
            )));
        }
        // Beside the last run's state, which a bad archive must not cost.
        let incoming = dir.root().join("incoming");
        remove_folder(&incoming).and_then(|()| fs::create_dir(&incoming))?;
        if let Err(problems) = staging::gather_files(&self.file, &incoming) {
            remove_folder(&incoming)?;
            return Err(Error::bad_input(problems));
        }
        self.store(&dir, &incoming, &secrets, control.cluster.nodes(&job.nodes), sateen)?;

        let launch = Launch {
            command: ["sateen", MASTER_COMMAND, &job.name].map(String::from).into(),
            folder: dir.run(),
            env: BTreeMap::from(
                [(var::HOME, home_text), (var::LOG, "info")]
                    .map(|(name, value)| (name.into(), value.into())),
            ),
            bin: dir.bin(),
            // So that a secret reaches containers one way only, which can renew it.
            unset: job.secrets.values().filter_map(SecretSource::variable).collect(),
            spare_daemons: true,
            logs: job.logs,
            hidden: dir.secrets().hidden_file().to_owned(),
            ..Launch::default()
        };
        control.cluster.launch(&master_id(), &launch).await?;
        drop(lock);
        let listening = async {
            while dir.master_address().is_none() && control.is_supervised() {
                sleep(Duration::from_millis(2)).await;
            }
        };
        timeout(LISTEN_LIMIT, listening).await.map_err(|_| {
            Error::failed(format!("the master did not listen within {LISTEN_LIMIT:?}"))
        })?;
        Ok(control)
    }

    /// Replaces the last run's state. The job's own file comes last, as it marks a job's existence.
    fn store(
        &self,
        dir: &JobDir,
        incoming: &Path,
        secrets: &[(String, Vec<u8>)],
        nodes: Vec<Node>,
        sateen: &Path,
    ) -> io::Result<()> {
        if dir.run().exists() {
            // Set aside first, so that what cannot be removed of it does not block this run.
            let old = tempfile::Builder::new().prefix("old-").tempdir_in(dir.root())?.keep();
            fs::rename(dir.run(), &old).map_err(at_path(&old))?;
            let _ = remove_folder(&old);
        }
        for folder in [dir.bin(), dir.plugins()] {
            fs::create_dir_all(&folder).map_err(at_path(&folder))?;
        }
        symlink(sateen, dir.bin().join("sateen")).map_err(at_path(&dir.bin()))?;
        for plugin in &self.plugins {
            write_atomically(&dir.plugin_file(&plugin.digest()), plugin.bytes())?;
        }
        fs::rename(incoming, dir.staging()).map_err(at_path(incoming))?;
        dir.secrets().create()?;
        secrets.iter().try_for_each(|(name, value)| dir.secrets().set(name, value))?;
        Token::generate()?.write(&dir.token_file())?;
        Token::generate()?.write(&dir.master_token_file())?;
        write_versioned(
            &dir.status_file(),
            &bare_status(&self.stored, &Planner::new(&self.stored.job, nodes)),
        )?;
        write_versioned(&dir.job_file(), &self.stored)
    }
}
