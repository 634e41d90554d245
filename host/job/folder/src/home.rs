//! The folder that holds all jobs, and the paths of the files in each job's own folder.

use std::fs::{DirBuilder, File};
use std::os::unix::fs::DirBuilderExt;
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::{env, fs, io};

use sateen_credentials::{Certificates, Credentials, Secrets, Token};
use sateen_machine::{at_path, remove_folder};
use sateen_model::{ContainerId, choices};
use sateen_spec::{Job, StoredJob, is_name, var};
use sateen_status::Status;

use crate::{read_versioned, write_versioned};

/// The folder that holds all of a user's jobs.
#[derive(Clone, Debug)]
pub struct Home(PathBuf);

#[derive(Debug, thiserror::Error)]
#[error("there is no job `{name}` in {}; {hint}", home.display())]
pub struct UnknownJob {
    name: String,
    home: PathBuf,
    hint: String,
}

impl Home {
    pub fn at(path: &Path) -> io::Result<Self> {
        path::absolute(path).map(Self)
    }

    /// `SATEEN_HOME`, or `sateen` in the user's state folder.
    pub fn from_env() -> io::Result<Self> {
        let set = |name: &str| env::var_os(name).filter(|path| !path.is_empty()).map(PathBuf::from);
        let state =
            || set("XDG_STATE_HOME").or_else(|| Some(env::home_dir()?.join(".local/state")));
        let path = set(var::HOME).or_else(|| Some(state()?.join("sateen")));
        Self::at(
            &path.ok_or_else(|| io::Error::other("set SATEEN_HOME to a folder for job state"))?,
        )
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Where compiled plugins are kept.
    pub fn cache(&self) -> PathBuf {
        self.0.join("compiled")
    }

    /// The folder for a job of this name, whether or not there is one yet.
    pub fn dir_for(&self, name: &str) -> JobDir {
        JobDir { name: name.to_owned(), root: self.0.join("jobs").join(name) }
    }

    pub fn job(&self, name: &str) -> Result<JobDir, UnknownJob> {
        Some(self.dir_for(name)).filter(|dir| is_name(name) && dir.exists()).ok_or_else(|| {
            let hint = choices(name, self.jobs().iter().map(JobDir::name));
            UnknownJob { name: name.to_owned(), home: self.0.clone(), hint }
        })
    }

    /// Sorted by name.
    pub fn jobs(&self) -> Vec<JobDir> {
        let entries = fs::read_dir(self.0.join("jobs")).into_iter().flatten().flatten();
        let dirs = entries.map(|entry| self.dir_for(&entry.file_name().to_string_lossy()));
        let mut jobs: Vec<JobDir> = dirs.filter(JobDir::exists).collect();
        jobs.sort_by(|a, b| a.name.cmp(&b.name));
        jobs
    }
}

/// One job's state. A new run under the same name replaces [`Self::run`], and keeps the rest.
#[derive(Clone, Debug)]
pub struct JobDir {
    name: String,
    root: PathBuf,
}

impl JobDir {
    /// The folder within [`Self::staging`] that has the `files` of each group.
    pub const GROUP_FILES: &str = "groups";

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn home(&self) -> &Path {
        self.root.ancestors().nth(2).unwrap_or(&self.root)
    }

    pub fn cache(&self) -> PathBuf {
        Home(self.home().to_owned()).cache()
    }

    /// Makes the job's folder, for its owner alone.
    pub fn create(&self) -> io::Result<()> {
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.root)
            .map_err(at_path(&self.root))
    }

    fn exists(&self) -> bool {
        self.job_file().is_file()
    }

    /// The file that is locked while a run is being set up.
    pub fn lock_file(&self) -> PathBuf {
        self.root.join("lock")
    }

    /// Waits for the lock on [`Self::lock_file`], which lasts until the result is dropped. The file
    /// is opened for writing, since NFS requires that for an exclusive lock.
    pub fn lock(&self) -> io::Result<File> {
        let lock = File::create(self.lock_file()).and_then(|file| file.lock().map(|()| file));
        lock.map_err(at_path(&self.lock_file()))
    }

    /// Where checkpoints go unless the job file names a folder.
    pub fn checkpoints(&self) -> PathBuf {
        self.root.join("checkpoints")
    }

    /// The folder of the automatic checkpoints of `job`.
    pub fn checkpoints_of(&self, job: &Job) -> PathBuf {
        job.checkpoints.dir.clone().unwrap_or_else(|| self.checkpoints())
    }

    pub fn run(&self) -> PathBuf {
        self.root.join("run")
    }

    pub fn job_file(&self) -> PathBuf {
        self.run().join("job.json")
    }

    pub fn status_file(&self) -> PathBuf {
        self.run().join("status.json")
    }

    pub fn token_file(&self) -> PathBuf {
        self.run().join("token")
    }

    /// Holds the token that commands need, which is never given to a container.
    pub fn master_token_file(&self) -> PathBuf {
        self.run().join("master-token")
    }

    /// The folder of TLS certificates, which exists only in a job that listens beyond loopback.
    pub fn certificates(&self) -> PathBuf {
        self.run().join("certificates")
    }

    /// The folder of the certificates that go into tickets, beside [`Self::certificates`].
    pub fn ticket_certificates(&self) -> PathBuf {
        self.run().join("ticket-certificates")
    }

    /// Holds the port of the last master, which its successor takes again for the sake of tickets.
    pub fn port_file(&self) -> PathBuf {
        self.run().join("port")
    }

    /// The file that says where in a cluster the job is. It stays until nothing is left there.
    pub fn deployment_file(&self) -> PathBuf {
        self.run().join("deployment.json")
    }

    /// Holds the archives that bring the job's files to other machines.
    pub fn archives(&self) -> PathBuf {
        self.run().join("archives")
    }

    /// The journal of the job's events.
    pub fn events(&self) -> PathBuf {
        self.run().join("events")
    }

    /// A journal of the step and the metrics.
    pub fn history(&self) -> PathBuf {
        self.run().join("history")
    }

    /// Holds the copy of a resumed checkpoint in which parameters are renamed or left out, until
    /// the job ends.
    pub fn renamed_checkpoint(&self) -> PathBuf {
        self.run().join("renamed")
    }

    /// The folder of what is removed when the job ends: secrets and containers' files.
    pub fn staging(&self) -> PathBuf {
        self.run().join("staging")
    }

    /// The folder where the files of a container's group are staged, and the one for its own copy.
    pub fn container_files(&self, id: &ContainerId) -> (PathBuf, PathBuf) {
        let own = self.staging().join("containers").join(&id.group).join(id.instance.to_string());
        (self.staging().join(Self::GROUP_FILES).join(&id.group), own)
    }

    pub fn remove_staging(&self) -> io::Result<()> {
        // The secrets go first, in case a container has left something that cannot be removed.
        let secrets = self.secrets();
        let _ = (fs::remove_dir_all(secrets.folder()), fs::remove_file(secrets.hidden_file()));
        remove_folder(&self.staging()).and(remove_folder(&self.renamed_checkpoint()))
    }

    /// The files of the embedded coordination store.
    pub fn store(&self) -> PathBuf {
        self.run().join("store")
    }

    /// Holds the master's address while it listens.
    pub fn address_file(&self) -> PathBuf {
        self.run().join("address")
    }

    /// The folder that holds the `sateen` binary, and comes first on each container's `PATH`.
    pub fn bin(&self) -> PathBuf {
        self.run().join("bin")
    }

    pub fn plugins(&self) -> PathBuf {
        self.run().join("plugins")
    }

    /// The job's own copy of a plugin.
    pub fn plugin_file(&self, digest: &str) -> PathBuf {
        self.plugins().join(format!("{}.wasm", digest.replace(':', "-")))
    }

    pub fn containers(&self) -> PathBuf {
        self.run().join("containers")
    }

    pub fn stored_job(&self) -> io::Result<StoredJob> {
        read_versioned(&self.job_file())
    }

    /// The last status that was recorded.
    pub fn status(&self) -> io::Result<Status> {
        read_versioned(&self.status_file())
    }

    pub fn set_status(&self, status: &Status) -> io::Result<()> {
        write_versioned(&self.status_file(), status)
    }

    /// Whether the job's end is recorded.
    pub fn has_ended(&self) -> bool {
        self.status().is_ok_and(|status| status.state.is_final())
    }

    pub fn token(&self) -> io::Result<Token> {
        Token::read(&self.token_file())
    }

    pub fn master_token(&self) -> io::Result<Token> {
        Token::read(&self.master_token_file())
    }

    pub fn credentials(&self) -> io::Result<Credentials> {
        self.with_certificates(self.token()?)
    }

    pub fn master_credentials(&self) -> io::Result<Credentials> {
        self.with_certificates(self.master_token()?)
    }

    fn with_certificates(&self, token: Token) -> io::Result<Credentials> {
        Ok(Credentials {
            token,
            certificates: Certificates::read(&self.certificates())?.map(Arc::new),
        })
    }

    pub fn secrets(&self) -> Secrets {
        Secrets::at(&self.staging())
    }

    /// The master's address. `None` unless the master listens, or did when it was killed.
    pub fn master_address(&self) -> Option<String> {
        fs::read_to_string(self.address_file()).ok()
    }
}
