//! A running job whose trainers are the test's own threads.
//!
//! Each container only keeps an instance's place, and exits when the test tells it to.

use std::fs::File;
use std::io::Write;
use std::thread;

use rustix::fs::{CWD, Mode, mkfifoat};
use sateen_client::Job;
use sateen_spec::JobDir;
use serde_json::Value;

use super::{Outcome, PATIENCE, Site, until};

const NAME: &str = "job";
/// A weight then holds minus the sum of its gradients.
pub(crate) const SGD: &str = r#"optimizers.default = { plugin = "sgd", params = { lr = 1 } }"#;

pub(crate) struct Running<'a> {
    site: &'a Site,
    /// A named pipe for each trainer. Its container exits with the number that it reads there.
    gates: Vec<File>,
}

impl Site {
    /// `settings` are dotted keys for the job file.
    pub(crate) fn start(&self, servers: u32, trainers: u32, settings: &[&str]) -> Running<'_> {
        self.start_with("", servers, trainers, settings)
    }

    pub(crate) fn start_with(
        &self,
        flags: &str,
        servers: u32,
        trainers: u32,
        settings: &[&str],
    ) -> Running<'_> {
        let gate = |instance| {
            let path = self.path(&format!("gate-{instance}"));
            let _ = std::fs::remove_file(&path);
            mkfifoat(CWD, &path, Mode::RWXU).unwrap();
            File::options().read(true).write(true).open(path).unwrap()
        };
        let job = Running { site: self, gates: (0..trainers).map(gate).collect() };
        let settings = settings.join("\n");
        let file = format!(
            r#"name = "{NAME}"
            servers.instances = {servers}
            checkpoint.dir = "checkpoints"
            training.timeout = "{PATIENCE:?}"
            {settings}
            [groups.workers]
            command = ["sh", "-c", "read code < gate-$SATEEN_INSTANCE; exit $code"]
            instances = {trainers}
            trainer = true"#
        );
        self.write("job.toml", file);
        self.sateen(&format!("run job.toml --detach {flags}")).succeeds();
        until("the job to start", || job.status()["state"] != "starting");
        job
    }
}

impl Running<'_> {
    pub(crate) fn dir(&self) -> JobDir {
        self.site.home().job(NAME).unwrap()
    }

    pub(crate) fn trainer(&self, instance: u32) -> Job {
        Job::connect_at(self.site.home().path(), NAME, Some(("workers", instance))).unwrap()
    }

    pub(crate) fn reader(&self) -> Job {
        Job::connect_at(self.site.home().path(), NAME, None).unwrap()
    }

    /// Runs `train` as each trainer at once, and returns the results in their order.
    pub(crate) fn train<T: Send>(&self, train: impl Fn(&Job) -> T + Sync) -> Vec<T> {
        thread::scope(|scope| {
            let train = &train;
            let spawn = |instance| scope.spawn(move || train(&self.trainer(instance)));
            let threads: Vec<_> = (0..self.gates.len() as u32).map(spawn).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    pub(crate) fn status(&self) -> Value {
        self.site.json(&format!("status {NAME}"))
    }

    pub(crate) fn pid(&self, group: &str, instance: usize) -> u32 {
        self.status()["groups"][group]["instances"][instance]["pid"].as_u64().unwrap() as u32
    }

    pub(crate) fn master_pid(&self) -> u32 {
        self.status()["master"]["pid"].as_u64().unwrap() as u32
    }

    /// Makes a trainer's container exit.
    pub(crate) fn exit(&self, instance: usize, code: i32) {
        writeln!(&self.gates[instance], "{code}").unwrap();
    }

    pub(crate) fn wait(&self) -> Outcome {
        self.site.sateen(&format!("wait {NAME}"))
    }

    /// Lets all trainers' containers exit, and waits for the last checkpoint.
    #[track_caller]
    pub(crate) fn complete(&self) {
        (0..self.gates.len()).for_each(|instance| self.exit(instance, 0));
        self.wait().succeeds();
    }
}
