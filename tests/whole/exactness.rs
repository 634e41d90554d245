//! Whatever becomes of its servers and its master, a job with two replicas ends with just the
//! values of one that was left alone.

use std::process::Child;

use sateen_model::Epoch;
use sateen_wire::{Link, ServerStub, block_on};
use serde_json::json;

use crate::data::checkpoints::{ADAM, digest_after, entries, train_until};
use crate::data::parameters::scalars;
use crate::data::protocol::addresses;
use crate::harness::process::{self, Paused};
use crate::harness::{Outcome, PATIENT, REPLICATED, Running, SGD, Site, until};

/// Disturbs a sync job that trains with Adam, and then an async one that counts.
fn stays_exact(settings: &str, disturb: impl Fn(&Site, &Running<'_>)) {
    const STEPS: u64 = 5;
    let site = Site::new();
    let job = site.start(2, 3, &[ADAM, REPLICATED, settings]);
    let rounds =
        job.train_during(|it, round| train_until(it, round * STEPS), || disturb(&site, &job));
    job.complete();
    assert_eq!(site.digest("checkpoints"), digest_after(&site, "", 1, rounds * STEPS));

    let job = site.start(2, 3, &[SGD, REPLICATED, settings, "training.mode = 'async'"]);
    let ids = Vec::from_iter(0..500);
    let count = |trainer: &sateen_client::Job, _| {
        let table = scalars(trainer);
        (0..STEPS).for_each(|_| table.push(&ids, &[-1.0; 500]).unwrap());
        trainer.step().unwrap();
    };
    let rounds = job.train_during(count, || disturb(&site, &job));
    assert_eq!(scalars(&job.reader()).pull(&ids).unwrap(), [(rounds * STEPS * 3) as f32; 500]);
}

/// Returns when shards are on their way, and cannot arrive until the paused server wakes.
fn begin_move(site: &Site, job: &Running<'_>, size: u32) -> (Paused, Child) {
    job.recovered();
    let paused = Paused::new(job.pid("servers/0"));
    let scale = site.spawn(&format!("scale job servers={size}"));
    job.once("a move", |it| it["shards"]["to_copy"].as_u64() > Some(0));
    (paused, scale)
}

#[test]
fn through_scaling_a_death_and_a_new_master_in_the_middle_of_a_move() {
    stays_exact(PATIENT, |site, job| {
        for size in [5, 3] {
            site.sateen(&format!("scale job servers={size}")).succeeds();
            assert_eq!(job.shards("copies").len(), size);
            job.await_steps();
        }
        job.kill("servers/0");
        job.await_steps();

        let (paused, scale) = begin_move(site, job, 4);
        job.without_master(|| drop(paused));
        assert_eq!(Outcome::of(scale).succeeds(), "scaled `servers` from 3 to 4\n");
        assert_eq!(job.shards("copies"), [32; 4]);
    });
}

#[test]
fn through_a_server_that_wakes_after_it_was_replaced() {
    stays_exact("", |_, job| {
        let pid = job.pid("servers/0");
        // As on a node that is cut off, the order to kill it cannot arrive.
        let pipes = entries(&job.dir().containers().join("servers/0"));
        let pipe = pipes.iter().find(|path| path.to_string_lossy().contains("/control-")).unwrap();
        std::fs::remove_file(pipe).unwrap();
        let paused = Paused::new(pid);
        until("the failover", || !job.events("failover").is_empty());
        job.await_steps();
        drop(paused);
        job.logged("servers/0", "holds no shard");
        job.await_steps();
        process::signal(pid, process::Signal::KILL);
        job.when("servers/0", |it| it["restarts"] == 1);
        job.recovered();
        assert_eq!(job.events("failover")[0]["silent"], true);
    });
}

#[test]
fn through_a_rolling_restart() {
    stays_exact(PATIENT, |site, job| {
        assert_eq!(
            site.sateen("restart job servers").succeeds(),
            "restarted servers/0, servers/1\n"
        );
        assert_eq!(job.column("servers", "restarts"), json!([1, 1]));
        assert!(job.events("failover").is_empty());
    });
}

#[test]
fn through_deaths_in_the_middle_of_a_move() {
    stays_exact(PATIENT, |site, job| {
        for victim in ["servers/2", "servers/1", "servers/0"] {
            let (paused, scale) = begin_move(site, job, 4);
            job.kill(victim);
            drop(paused);
            Outcome::of(scale)
                .exits(1, &format!("from 2 to 4 was rolled back: {victim} was killed"));
            assert_eq!(job.shards("copies"), [64; 2]);
        }
    });
}

#[test]
fn through_deaths_at_any_point_of_a_move() {
    stays_exact(PATIENT, |site, job| {
        for (epochs, victim) in [(7, 0), (30, 1), (15, 1), (45, 0)] {
            job.recovered();
            let (status, size) = (job.status(), 6 - job.shards("copies").len());
            let due = status["shards"]["epoch"].as_u64().map(|epoch| epoch + epochs);
            let mut scale = site.spawn(&format!("scale job servers={size}"));
            until("the move to go on", || {
                job.status()["shards"]["epoch"].as_u64() >= due
                    || scale.try_wait().unwrap().is_some()
            });
            job.kill(&format!("servers/{victim}"));
            assert!([Some(0), Some(1)].contains(&Outcome::of(scale).code));
        }
    });
}

/// A job has one such swap, since a paused server would keep an earlier one's probation from ending.
fn dies_in_a_swap(victim: usize) {
    stays_exact(PATIENT, |site, job| {
        job.recovered();
        let (other, credentials) =
            (addresses(job).remove(1 - victim), job.dir().credentials().unwrap());
        let plugin = job.status()["optimizers"]["default"]["plugin"].as_str().unwrap().to_owned();
        let has_candidate = || {
            let report = async {
                ServerStub::connect(&other, &credentials).await?.report(Epoch(1), None).await
            };
            block_on(report).unwrap().unwrap().server_state.candidate.is_some()
        };
        let victim = format!("servers/{victim}");
        let _paused = Paused::new(job.pid(&victim));
        let swap = site.spawn(&format!("swap job default {plugin}"));
        until("the other server to load it", has_candidate);
        job.kill(&victim);
        Outcome::of(swap).succeeds();
    });
}

#[test]
fn through_the_first_servers_death_in_the_middle_of_a_swap() {
    dies_in_a_swap(0);
}

#[test]
fn through_the_second_servers_death_in_the_middle_of_a_swap() {
    dies_in_a_swap(1);
}
