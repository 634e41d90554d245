//! Where the time and the memory go, in the status and for handlers, and what `autoscale` makes of it.
//!
//! The sleeps here are the slowness that is to be found. Each test waits on a condition.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread::{self, sleep};
use std::time::Duration;

use sateen_client::{Address, Init, ModelOptions, TableOptions};
use serde_json::json;

use crate::harness::process::Paused;
use crate::harness::{PATIENT, Running, SGD, Site, assert_contains, until};
use crate::plugin::handlers::handler;
use crate::plugin::swap::Counter;

/// Repeats `work` on a thread of its own for as long as `meanwhile` runs.
pub(crate) fn beside<T>(mut work: impl FnMut() + Send, meanwhile: impl FnOnce() -> T) -> T {
    struct Done<'a>(&'a AtomicBool);
    impl Drop for Done<'_> {
        fn drop(&mut self) {
            self.0.store(true, SeqCst);
        }
    }
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                work();
            }
        });
        let _done = Done(&is_done);
        meanwhile()
    })
}

/// Two trainers take steps during `meanwhile`, and compute for so many milliseconds in each.
fn training<T>(job: &Running<'_>, millis: [u64; 2], meanwhile: impl FnOnce() -> T) -> T {
    /// The other trainer's last step must not wait for this one.
    struct Finishing(Counter);
    impl Drop for Finishing {
        fn drop(&mut self) {
            let _ = self.0.job.finish();
        }
    }
    let trainer = |instance: u32| {
        let own = Finishing(Counter::new(job.trainer(instance)));
        move || {
            sleep(Duration::from_millis(millis[instance as usize]));
            let Finishing(counter) = &own;
            counter.table.pull(&counter.ids).map(|_| counter.steps(1)).unwrap();
        }
    };
    beside(trainer(0), || beside(trainer(1), meanwhile))
}

/// The first server is paused for nine tenths of the time during `meanwhile`.
fn throttled<T>(job: &Running<'_>, meanwhile: impl FnOnce() -> T) -> T {
    let pid = job.pid("servers/0");
    let throttle = || {
        let paused = Paused::new(pid);
        sleep(Duration::from_millis(180));
        drop(paused);
        sleep(Duration::from_millis(20));
    };
    beside(throttle, meanwhile)
}

/// Runs a job with slow servers, one with a slow trainer and one with slow trainers. `check` gets
/// each with the kind of its bottleneck, and words of its sentence.
pub(crate) fn three_jobs(check: impl Fn(&Site, &Running<'_>, &str, &str)) {
    for (millis, kind, words) in [
        ([1, 1], "servers", "waiting for the servers, and servers/0 has a load of"),
        ([1, 230], "straggler", "workers/1 is a straggler"),
        ([230, 230], "compute", "The trainers' own compute takes"),
    ] {
        let site = Site::new();
        let job = site.start(1, 2, &[SGD, PATIENT]);
        let check = || check(&site, &job, kind, words);
        training(&job, millis, || if kind == "servers" { throttled(&job, check) } else { check() });
    }
}

#[test]
fn three_jobs_each_get_their_sentence() {
    three_jobs(|site, job, kind, words| {
        job.once(kind, |it| {
            let waiting = |id: usize| it["groups"]["workers"]["instances"][id]["waiting"].as_f64();
            let load = it["groups"]["servers"]["instances"][0]["shards"]["load"].as_f64();
            let waits = [0, 1].map(|id| waiting(id).map(|share| share > 0.5));
            it["bottleneck"]["kind"] == kind
                && waits == [Some(kind != "compute"), Some(kind == "servers")]
                && (load > Some(0.7)) == (kind == "servers")
        });
        until(words, || site.sateen("status job").succeeds().contains(words));
    });
}

#[test]
fn a_tables_figures_are_exact_with_replicas_and_outlive_a_master_and_the_job() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, "servers.replicas = 2", "servers.shards = 4"]);
    let (trainer, ids) = (job.trainer(0), Vec::from_iter(0..1000));
    let options = TableOptions::default().admit_after(2).evict_after(2);
    let table = trainer.table_with("t", 4, "default", Init::Zeros, options).unwrap();
    trainer.dense("d", &[1], &[0.0], "default").unwrap();
    for ids in [&ids[..], &ids[..600], &ids[..100], &ids[..100]] {
        table.pull(ids).unwrap();
        table.push(ids, &vec![1.0; 4 * ids.len()]).and(trainer.step()).unwrap();
    }
    let counts = || {
        let tables = &job.status()["parameters"];
        assert_eq!(tables.as_object().unwrap().len(), 1);
        json!(
            ["rows", "admitted", "evicted", "lookups", "misses", "optimizer"]
                .map(|it| &tables["t"][it])
        )
    };
    let expected = json!([100, 600, 500, 1800, 1600, "default"]);
    until("the counts", || counts() == expected);
    let figures = &job.status()["parameters"]["t"];
    assert!(figures["missing"].as_f64() > Some(0.5));
    until("the servers to report both copies", || {
        let used: u64 = job.shards("used_bytes").iter().sum();
        (used / 4..=used / 2).contains(&figures["bytes"].as_u64().unwrap())
    });
    assert_contains(site.sateen("status job").succeeds(), "default (sgd)");

    until("the stored status", || {
        trainer.report(&[("loss", fastrand::f64())]).unwrap();
        job.dir().status().unwrap().parameters.get("t").is_some_and(|it| it.counts.evicted == 500)
    });
    job.replace_master();
    assert_eq!(counts(), expected);
    drop((table, trainer));
    job.complete();
    assert_eq!(counts(), expected);
}

#[test]
fn a_trainer_that_has_not_begun_is_named() {
    let site = Site::new();
    let job = site.start(1, 2, &[SGD]);
    let first = Counter::new(job.trainer(0));
    thread::scope(|scope| {
        scope.spawn(|| first.steps(1));
        let words = "for workers/1, which is not training yet";
        until(words, || site.sateen("status job").succeeds().contains(words));
        Counter::new(job.trainer(1)).steps(1);
    });
}

#[test]
fn memory_that_fills_is_named_with_its_table() {
    let site = Site::new();
    let job =
        site.start(1, 1, &[SGD, "servers.memory = '1GiB'", "servers.reserved_memory = '900MiB'"]);
    let (trainer, mut next) = (job.trainer(0), 0..);
    let table = trainer.table("wide", 256, "default", Init::Zeros).unwrap();
    let grow = || {
        let ids = Vec::from_iter(next.by_ref().take(150));
        table.push(&ids, &vec![1.0; 150 * 256]).and(trainer.step()).unwrap();
        sleep(Duration::from_millis(50));
    };
    let status =
        beside(grow, || job.once("the forecast", |it| it["bottleneck"]["kind"] == "memory"));
    let text = status["bottleneck"]["text"].as_str().unwrap();
    assert!(text.contains("servers/0 will be full in about") && text.contains("`wide`"), "{text}");
    assert!(status["parameters"]["wide"]["bytes_per_second"].as_f64() > Some(0.0));
    job.once("its end", |it| it["parameters"]["wide"]["bytes_per_second"] == 0.0);
}

#[test]
fn a_handler_sees_the_figures_and_a_follower_is_listed_while_it_follows() {
    let site = Site::new();
    let job = site.start(1, 2, &[SGD, &handler(&site, "h", "never", &[])]);
    let follower = ModelOptions::default()
        .follow(&Address::Within(site.home().path().into(), "job".into()))
        .unwrap();
    training(&job, [20, 20], || {
        job.once("the figures", |it| {
            it["bottleneck"]["kind"] == "compute" && it["followers"] != json!({})
        });
        site.sateen("swap job h h.wasm --param on=Started --param do=figures").succeeds();
        let seen = job.logged("master", "figures: ");
        let own = format!(":{}\", step", std::process::id());
        for words in ["rows: 200", "group: \"workers\", instance: 1, compute: ", &own, "Some(("] {
            assert_contains(&seen, words);
        }
    });
    drop(follower);
    job.once("it to go", |it| it["followers"] == json!({}));
}

#[test]
fn autoscale_grows_a_job_whose_servers_are_slow_shrinks_it_afterwards_and_then_leaves_it() {
    let site = Site::new();
    let autoscale = "handlers.size = { plugin = 'autoscale', params = { max = 2, cooldown = '1s', every = '500ms' } }";
    let job = site.start(1, 2, &[SGD, PATIENT, autoscale]);
    let sizes = || Vec::from_iter(job.events("scale-finished").iter().map(|it| it["to"].clone()));
    let stays = |expected: &[u32]| {
        let step = job.step() + 150;
        until("more steps", || job.step() >= step);
        assert_eq!(sizes(), expected);
    };
    training(&job, [30, 30], || {
        stays(&[]);
        throttled(&job, || until("more servers", || sizes() == [2]));
        until("fewer servers", || sizes() == [2, 1]);
        stays(&[2, 1]);
    });
}
