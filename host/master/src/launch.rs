//! Stores a job in its folder, and starts its master.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder};
use std::io;
use std::os::unix::fs::{DirBuilderExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;

use sateen_cluster::{Cluster, Launch, remove_folder};
use sateen_model::{ContainerId, Node};
use sateen_params::checkpoint::Pending;
use sateen_spec::{
    Home, Job, JobDir, MASTER, Problems, SecretSource, Token, VOLUME, at_path, var,
    write_atomically, write_versioned,
};
use tokio::time::{sleep, timeout};

use crate::measure::bare_status;
use crate::planner::Planner;
use crate::remote::Departure;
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
        let is_here = |folder: &&PathBuf| job.kubernetes.is_none() || !folder.starts_with(VOLUME);
        if let Some(folder) = job.checkpoints.dir.as_ref().filter(is_here) {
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
        if dir.deployment_file().exists() {
            Control::open(dir.clone(), sateen).await?.make_way(&warn).await?;
        }
        let lock = dir.lock()?;
        let control = Control::new(dir.clone(), sateen);
        if !control.cluster.running().is_empty() || dir.deployment_file().exists() {
            let name = &job.name;
            let is_orphaned = !control.is_supervised() && !dir.deployment_file().exists();
            let how = if is_orphaned { " without supervision" } else { "" };
            return Err(still_running(name, how));
        }
        // Beside the last run's state, which a bad archive must not cost.
        let incoming = dir.root().join("incoming");
        remove_folder(&incoming).and_then(|()| fs::create_dir(&incoming))?;
        if let Err(problems) = staging::gather_files(&self.file, &incoming) {
            remove_folder(&incoming)?;
            return Err(Error::bad_input(problems));
        }
        let tokens = [Token::generate()?, Token::generate()?];
        let departure = match (&job.kubernetes, &job.coordination.zookeeper) {
            (Some(_), _) => Departure::prepare(&self, &dir, &incoming, &warn).await.map(Some),
            (None, Some(ensemble)) => stores::plant_in_zookeeper(ensemble, &job.name, &tokens)
                .await
                .map(|()| None)
                .map_err(Error::from),
            (None, None) => Ok(None),
        };
        let departure = departure
            .or_else(|error| remove_folder(&incoming).map_err(Error::from).and(Err(error)))?;
        // There is something only if the last run had no orderly end, and it is no reason to fail.
        stores::remove(&dir).await.unwrap_or_else(|error| warn(error.to_string()));
        if let Some(departure) = departure {
            self.store(&dir, &tokens, Vec::new(), || fs::rename(&incoming, dir.archives()))?;
            return departure.set_out(self, (control, lock), &tokens, &secrets, sateen, warn).await;
        }
        let nodes = control.cluster.nodes(&job.nodes).into_iter().map(|offer| offer.node).collect();
        self.store(&dir, &tokens, nodes, || {
            symlink(sateen, dir.bin().join("sateen")).map_err(at_path(&dir.bin()))?;
            fs::rename(&incoming, dir.staging()).map_err(at_path(&incoming))?;
            dir.secrets().create()?;
            secrets.iter().try_for_each(|(name, value)| dir.secrets().set(name, value))?;
            stores::plant_in_folder(&dir, &job.coordination)
        })?;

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

    pub(crate) fn store_plugins(&self, dir: &JobDir) -> io::Result<()> {
        self.plugins
            .iter()
            .try_for_each(|it| write_atomically(&dir.plugin_file(&it.digest()), it.bytes()))
    }

    /// Replaces the last run's state. The job's own file comes last, as it marks a job's existence.
    fn store(
        &self,
        dir: &JobDir,
        [token, master_token]: &[Token; 2],
        nodes: Vec<Node>,
        furnish: impl FnOnce() -> io::Result<()>,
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
        self.store_plugins(dir)?;
        furnish()?;
        token.write(&dir.token_file())?;
        master_token.write(&dir.master_token_file())?;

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

pub(crate) fn still_running(name: &str, how: &str) -> Error {
    Error::bad_input(format!("the job `{name}` is running{how}; end it with `sateen stop {name}`"))
}

impl Control {
    /// Under the job's lock.
    pub(crate) async fn launch_master(&self, job: &Job, role: Role) -> io::Result<()> {
        let mut next = self.cluster.latest(&ContainerId::new(MASTER, role.slot));
        next.launch += 1;
        self.cluster.launch(&next, &master_launch(&self.dir, job, role)).await.map(drop)
    }
}

/// A master runs under a shim like any container, which keeps its log.
pub fn master_launch(dir: &JobDir, job: &Job, role: Role) -> Launch {
    let config = &job.coordination;
    let mut command =
        Vec::from(["sateen", MASTER_COMMAND, &job.name, &role.slot.to_string()].map(String::from));
    command.extend(role.rescues.then(|| "--rescue".into()));
    let spared = if config.standby_masters > 0 { SPARED_TIMEOUTS } else { 1 };
    Launch {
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
    }
}
