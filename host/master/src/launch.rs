//! Stores a job in its folder, and starts its master.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::Path;
use std::time::Duration;

use sateen_cluster::{Cluster, Launch, remove_folder};
use sateen_model::{ContainerId, Node};
use sateen_params::checkpoint::Pending;
use sateen_spec::{
    Home, Job, JobDir, MASTER, Problems, SecretSource, Token, at_path, var, write_atomically,
    write_versioned,
};
use tokio::time::{sleep, timeout};

use crate::measure::bare_status;
use crate::planner::Planner;
use crate::{Control, Error, MASTER_COMMAND, Prepared, Role, staging, stores};

/// A master listens within milliseconds, unless the machine is starved.
const LISTEN_LIMIT: Duration = Duration::from_secs(60);
/// A standby takes over from a silent master, which is left this many time-outs to wake and exit.
const SPARED_TIMEOUTS: u32 = 10;

impl Prepared {
    /// Starts the job, and returns once its master answers. `sateen` is this binary.
    pub async fn launch(
        self,
        home: &Home,
        sateen: &Path,
        warn: impl Fn(String),
    ) -> Result<Control, Error> {
        let job = &self.stored.job;
        if home.path().to_str().is_none_or(|text| text.contains(':')) {
            let why = "must be UTF-8 without a colon, to go on the PATH";
            return Err(Error::bad_input(format!("{} {why}", var::HOME)));
        }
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
            let how = if control.is_supervised() { "" } else { " without supervision" };
            return Err(Error::bad_input(format!(
                "the job `{name}` is running{how}; end it with `sateen stop {name}`"
            )));
        }
        // Beside the last run's state, which a bad archive must not cost.
        let incoming = dir.root().join("incoming");
        remove_folder(&incoming).and_then(|()| fs::create_dir(&incoming))?;
        if let Err(problems) = staging::gather_files(&self.file, &incoming) {
            remove_folder(&incoming)?;
            return Err(Error::bad_input(problems));
        }
        let tokens = [Token::generate()?, Token::generate()?];
        if let Some(ensemble) = &job.coordination.zookeeper
            && let Err(error) = stores::plant_in_zookeeper(ensemble, &job.name, &tokens).await
        {
            remove_folder(&incoming)?;
            return Err(error.into());
        }
        // There is something only if the last run had no orderly end, and it is no reason to fail.
        stores::remove(&dir).await.unwrap_or_else(|error| warn(error.to_string()));
        self.store(&dir, &incoming, &secrets, &tokens, control.cluster.nodes(&job.nodes), sateen)?;

        for slot in 0..=job.coordination.standby_masters {
            control.launch_master(job, Role { slot, rescues: false }).await?;
        }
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
        [token, master_token]: &[Token; 2],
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
        token.write(&dir.token_file())?;
        master_token.write(&dir.master_token_file())?;
        stores::plant_in_folder(dir, &self.stored.job.coordination)?;
        write_versioned(
            &dir.status_file(),
            &bare_status(
                dir,
                &self.stored,
                &Planner::new(&self.stored.job, self.stored.shards, nodes),
            ),
        )?;
        write_versioned(&dir.job_file(), &self.stored)
    }
}

impl Control {
    /// Under the job's lock. A master runs under a shim like any container, which keeps its log.
    pub(crate) async fn launch_master(&self, job: &Job, role: Role) -> io::Result<()> {
        let (dir, config) = (&self.dir, &job.coordination);
        let mut command = Vec::from(
            ["sateen", MASTER_COMMAND, &job.name, &role.slot.to_string()].map(String::from),
        );
        command.extend(role.rescues.then(|| "--rescue".into()));
        let spared = if config.standby_masters > 0 { SPARED_TIMEOUTS } else { 1 };
        let launch = Launch {
            command,
            folder: dir.run(),
            env: BTreeMap::from(
                [(var::HOME, &*dir.home().to_string_lossy()), (var::LOG, "info")]
                    .map(|(name, value)| (name.into(), value.into())),
            ),
            bin: dir.bin(),
            // So that a secret reaches containers one way only, which can renew it.
            unset: job.secrets.values().filter_map(SecretSource::variable).collect(),
            spare_daemons: true,
            revive: (!role.rescues).then(|| config.heartbeat_timeout * spared),
            logs: job.logs,
            hidden: dir.secrets().hidden_file().to_owned(),
            ..Launch::default()
        };
        let mut next = self.cluster.latest(&ContainerId::new(MASTER, role.slot));
        next.launch += 1;
        self.cluster.launch(&next, &launch).await.map(drop)
    }
}
