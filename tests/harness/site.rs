//! A user's folder, with a `SATEEN_HOME` of its own.

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};

use sateen_job_folder::Home;
use serde_json::Value;
use tempfile::TempDir;

use super::{assert_contains, process, until};

pub(crate) const SATEEN: &str = env!("CARGO_BIN_EXE_sateen");

/// Its jobs are killed when it is dropped.
pub(crate) struct Site {
    folder: TempDir,
    /// The namespace of its jobs, if they run on Kubernetes.
    pub(super) namespace: Option<String>,
    pub(super) is_on_slurm: bool,
}

impl Site {
    pub(crate) fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), namespace: None, is_on_slurm: false }
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub(crate) fn home(&self) -> Home {
        Home::at(&self.path("home")).unwrap()
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// Copies a file of the repository.
    pub(crate) fn copy(&self, file: &str, name: &str) {
        fs::copy(super::in_repository(file), self.path(name)).unwrap();
    }

    /// `line` is split at spaces.
    pub(crate) fn command(&self, line: &str) -> Command {
        let mut command = Command::new(SATEEN);
        command.args(line.split_whitespace()).current_dir(self.folder.path());
        command.env("SATEEN_HOME", self.home().path());
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub(crate) fn spawn(&self, line: &str) -> Child {
        self.command(line).spawn().unwrap()
    }

    pub(crate) fn sateen(&self, line: &str) -> Outcome {
        Outcome::of(self.spawn(line))
    }

    #[track_caller]
    pub(crate) fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.sateen(&format!("{line} --json")).succeeds()).unwrap()
    }

    /// For the commands that print an object a line.
    #[track_caller]
    pub(crate) fn json_lines(&self, line: &str) -> Vec<Value> {
        let lines = self.sateen(&format!("{line} --json")).succeeds();
        lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub(crate) fn digest(&self, checkpoint: &str) -> String {
        self.json(&format!("checkpoint inspect {checkpoint}"))["digest"].as_str().unwrap().into()
    }

    #[track_caller]
    pub(crate) fn assert_no_process_is_left(&self) {
        until("every process to end", || process::under(self.home().path()).is_empty());
        if self.namespace.is_some() {
            assert_eq!(self.pods("").len(), 0);
        }
        if self.is_on_slurm {
            assert_eq!(self.tasks().first(), None);
        }
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        for job in self.home().jobs() {
            if std::thread::panicking() {
                eprintln!("{}", self.sateen(&format!("logs {}", job.name())).out);
                eprintln!("{}", self.sateen(&format!("status {}", job.name())).out);
            }
            self.sateen(&format!("stop --force {}", job.name()));
        }
        if let Some(namespace) = &self.namespace {
            self.kubectl(&format!("delete namespace {namespace} --wait=false"));
        }
    }
}

/// How a command ended.
#[derive(Debug)]
pub(crate) struct Outcome {
    pub(crate) code: Option<i32>,
    pub(crate) out: String,
    pub(crate) err: String,
}

impl Outcome {
    pub(crate) fn of(command: Child) -> Self {
        let Output { status, stdout, stderr } = command.wait_with_output().unwrap();
        let [out, err] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { code: status.code(), out, err }
    }

    /// Returns the standard output.
    #[track_caller]
    pub(crate) fn succeeds(self) -> String {
        assert_eq!(self.code, Some(0), "{}{}", self.out, self.err);
        self.out
    }

    /// Returns the standard error.
    #[track_caller]
    pub(crate) fn exits(self, code: i32, message: &str) -> String {
        assert_eq!(self.code, Some(code), "{}{}", self.out, self.err);
        assert_contains(&self.err, message);
        self.err
    }
}

/// Makes three tests of each function that takes a [`Site`].
macro_rules! on_all_clusters {
    ($($scenario:ident),* $(,)?) => {
        mod local {
            $(#[test]
            fn $scenario() {
                super::$scenario(&crate::harness::Site::new());
            })*
        }

        mod kubernetes {
            $(#[test]
            #[ignore = "needs Kubernetes"]
            fn $scenario() {
                super::$scenario(&crate::harness::Site::on_kubernetes());
            })*
        }

        mod slurm {
            $(#[test]
            #[ignore = "needs Slurm"]
            fn $scenario() {
                super::$scenario(&crate::harness::Site::on_slurm());
            })*
        }
    };
}
pub(crate) use on_all_clusters;
