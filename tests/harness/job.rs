//! A running job whose trainers are the test's own threads.

use std::ops::Deref;
use std::thread;

use sateen_client::Job;

use super::{App, GATED, PATIENCE, Site, until};

/// A weight then holds minus the sum of its gradients.
pub(crate) const SGD: &str = r#"optimizers.default = { plugin = "sgd", params = { lr = 1 } }"#;

pub(crate) struct Running<'a> {
    app: App<'a>,
    trainers: u32,
}

impl<'a> Deref for Running<'a> {
    type Target = App<'a>;

    fn deref(&self) -> &App<'a> {
        &self.app
    }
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
        let settings = settings.join("\n");
        let file = format!(
            r#"servers.instances = {servers}
            checkpoint.dir = "checkpoints"
            training.timeout = "{PATIENCE:?}"
            {settings}
            [groups.workers]
            {GATED}
            instances = {trainers}
            trainer = true"#
        );
        let app = self.app_with(flags, &file);
        until("the job to start", || app.status()["state"] != "starting");
        Running { app, trainers }
    }
}

impl Running<'_> {
    pub(crate) fn trainer(&self, instance: u32) -> Job {
        self.connect(&format!("workers/{instance}"))
    }

    /// Runs `train` as each trainer at once, and returns the results in their order.
    pub(crate) fn train<T: Send>(&self, train: impl Fn(&Job) -> T + Sync) -> Vec<T> {
        thread::scope(|scope| {
            let train = &train;
            let spawn = |instance| scope.spawn(move || train(&self.trainer(instance)));
            let threads: Vec<_> = (0..self.trainers).map(spawn).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).collect()
        })
    }

    /// Makes a trainer's container exit.
    pub(crate) fn exit(&self, instance: u32, code: i32) {
        self.end(&format!("workers/{instance}"), code);
    }

    /// Lets all trainers' containers exit, and waits for the last checkpoint.
    #[track_caller]
    pub(crate) fn complete(&self) {
        (0..self.trainers).for_each(|instance| self.exit(instance, 0));
        self.wait().succeeds();
    }
}
