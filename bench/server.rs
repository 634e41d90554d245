//! A real job with one server, whose one trainer is the benchmark itself.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sateen_client::Job;
use tempfile::TempDir;

const NAME: &str = "bench";

/// The job is killed when this is dropped.
pub(crate) struct Server {
    sateen: PathBuf,
    home: TempDir,
}

impl Server {
    /// `settings` are the job file's other tables.
    pub(crate) fn start(sateen: &Path, settings: &str) -> Result<Self> {
        let server = Self { sateen: sateen.to_owned(), home: TempDir::new()? };
        // The container only keeps the trainer's place, for as long as this process lives.
        let keeper = format!(r#"["tail", "--pid={}", "-f", "/dev/null"]"#, std::process::id());
        let job = format!(
            "name = \"{NAME}\"\n{settings}\n[groups.trainer]\ntrainer = true\ncommand = {keeper}\n"
        );
        fs::write(server.home.path().join("job.toml"), job)?;
        server.sateen(&["run", "job.toml", "--detach"])?;
        Ok(server)
    }

    fn sateen(&self, arguments: &[&str]) -> Result<Vec<u8>> {
        let home = self.home.path();
        let output = Command::new(&self.sateen)
            .args(arguments)
            .current_dir(home)
            .env("SATEEN_HOME", home)
            .output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(output.stdout)
    }

    pub(crate) fn connect(&self) -> Result<Job> {
        Ok(Job::connect_at(self.home.path(), NAME, Some(("trainer", 0)))?)
    }

    /// The server's resident memory.
    pub(crate) fn memory(&self) -> Result<u64> {
        let status: serde_json::Value =
            serde_json::from_slice(&self.sateen(&["status", NAME, "--json"])?)?;
        status["groups"]["servers"]["instances"][0]["memory_bytes"]
            .as_u64()
            .context("the server is not running")
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if let Err(error) = self.sateen(&["stop", NAME, "--force"]) {
            eprintln!("cannot stop the job: {error}");
        }
    }
}
