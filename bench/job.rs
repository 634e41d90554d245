//! A real job, in a folder of its own.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};
use sateen_job_folder::{Home, JobDir};
use serde_json::Value;
use tempfile::TempDir;

pub(crate) const NAME: &str = "bench";

/// The job is killed when this is dropped.
pub(crate) struct Running {
    sateen: PathBuf,
    home: TempDir,
}

impl Running {
    /// `text` is the job file, without the name.
    pub(crate) fn start(sateen: &Path, text: &str) -> Result<Self> {
        let job = Self { sateen: sateen.to_owned(), home: TempDir::new()? };
        fs::write(job.home.path().join("job.toml"), format!("name = '{NAME}'\n{text}"))?;
        job.sateen(&["run", "job.toml", "--detach"])?;
        Ok(job)
    }

    pub(crate) fn sateen(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        let home = self.home.path();
        let output = Command::new(&self.sateen)
            .args(arguments)
            .current_dir(home)
            .env("SATEEN_HOME", home)
            .output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(output.stdout)
    }

    pub(crate) fn home(&self) -> &Path {
        self.home.path()
    }

    pub(crate) fn dir(&self) -> Result<JobDir> {
        Ok(Home::at(self.home.path())?.dir_for(NAME))
    }

    /// In the place of the first instance of `group`.
    pub(crate) fn connect(&self, group: &str) -> Result<sateen_client::Job> {
        Ok(sateen_client::Job::connect_at(self.home.path(), NAME, Some((group, 0)))?)
    }

    pub(crate) fn status(&self) -> Result<Value> {
        Ok(serde_json::from_slice(&self.sateen(&["status", NAME, "--json"])?)?)
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Err(error) = self.sateen(&["stop", NAME, "--force"]) {
            eprintln!("cannot stop the job: {error}");
        }
    }
}
