//! A job's servers, and training that goes on while a test disturbs them.

use std::sync::Mutex;
use std::thread;

use sateen_client::Job;
use serde_json::Value;

use super::process::{self, Signal};
use super::{App, Running, eventually, until};

/// A paused server is then neither replaced nor killed, so a test can hold a move or a swap with it.
pub(crate) const PATIENT: &str =
    "servers.failover_timeout = '1h'\ncoordination.heartbeat_timeout = '1h'";
pub(crate) const REPLICATED: &str = "servers.replicas = 2";

impl App<'_> {
    pub(crate) fn step(&self) -> u64 {
        self.status()["step"].as_u64().unwrap()
    }

    #[track_caller]
    pub(crate) fn await_steps(&self) {
        let step = self.step();
        until("training to go on", || self.step() > step + 1);
    }

    /// Returns the status once `holds` for it.
    #[track_caller]
    pub(crate) fn once(&self, awaited: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(awaited, || Some(self.status()).filter(&holds))
    }

    /// Returns once the master has noticed.
    #[track_caller]
    pub(crate) fn kill(&self, container: &str) {
        let pid = self.pid(container);
        process::signal(pid, Signal::KILL);
        self.when(container, |it| it["pid"] != pid || it["state"] != "running");
    }

    #[track_caller]
    pub(crate) fn recovered(&self) {
        self.once("the recovery", |it| it["activity"] == "ready");
    }

    /// Returns the event, once the job has gone back this many `times` and runs its trainers again.
    #[track_caller]
    pub(crate) fn rewound(&self, times: usize) -> Value {
        let event =
            eventually("the job to go back", || self.events("job-rewound").get(times - 1).cloned());
        self.recovered();
        self.when_in("workers/0", "running");
        event
    }

    /// What each server has: its `owned` shards, or its `copies`.
    pub(crate) fn shards(&self, field: &str) -> Vec<u64> {
        eventually("the servers' reports", || {
            self.column("servers", "shards")
                .as_array()?
                .iter()
                .map(|it| it[field].as_u64())
                .collect()
        })
    }
}

impl Running<'_> {
    /// Has each trainer do the same number of rounds, from 1, until `meanwhile` has returned.
    /// Returns that number.
    pub(crate) fn train_during(
        &self,
        round: impl Fn(&Job, u64) + Sync,
        meanwhile: impl FnOnce(),
    ) -> u64 {
        struct Over<'a>(&'a Mutex<(u64, bool)>);
        impl Drop for Over<'_> {
            fn drop(&mut self) {
                self.0.lock().unwrap().1 = true;
            }
        }
        let rounds = Mutex::new((0, false));
        let begins = |&next: &u64| {
            let (begun, is_over) = &mut *rounds.lock().unwrap();
            *begun = if *is_over { *begun } else { next.max(*begun) };
            next <= *begun
        };
        thread::scope(|scope| {
            scope
                .spawn(|| self.train(|job| (1..).take_while(begins).for_each(|it| round(job, it))));
            let _over = Over(&rounds);
            self.await_steps();
            meanwhile();
            self.await_steps();
        });
        rounds.into_inner().unwrap().0
    }
}
