//! Swapping an optimizer, and trying one in its shadow.

use std::fs;

use sateen_client::{Init, Job, Table};
use serde_json::{Value, json};

use crate::data::parameters::scalars;
use crate::harness::process::{self, Signal};
use crate::harness::{GATED, Outcome, Running, SGD, Site, assert_contains, assert_near, until};
use crate::plugin::handlers::handler;
use crate::plugin::optimizers::FAULTY;

/// Rows on every server, each of which gets a gradient of -1 in each step.
pub(crate) struct Counter {
    pub(crate) job: Job,
    pub(crate) table: Table,
    pub(crate) ids: Vec<u64>,
}

impl Counter {
    pub(crate) fn new(job: Job) -> Self {
        Self { table: scalars(&job), job, ids: (0..200).collect() }
    }

    pub(crate) fn steps(&self, steps: u64) {
        for _ in 0..steps {
            self.table.push(&self.ids, &vec![-1.0; self.ids.len()]).unwrap();
            self.job.step().unwrap();
        }
    }

    /// The value that all rows have.
    #[track_caller]
    pub(crate) fn value(&self) -> f32 {
        let rows = self.table.pull(&self.ids).unwrap();
        assert!(rows.iter().all(|&row| row == rows[0]), "the rows differ: {rows:?}");
        rows[0]
    }

    /// Takes steps for as long as `meanwhile` runs.
    pub(crate) fn during<T>(&self, meanwhile: impl FnOnce() -> T) -> T {
        crate::tools::figures::beside(|| self.steps(1), meanwhile)
    }
}

pub(crate) fn running(job: &Running<'_>) -> Value {
    job.status()["optimizers"]["default"].clone()
}

#[test]
fn a_swap_keeps_the_slots_that_fit_and_the_values_of_the_same_plugin() {
    let site = Site::new();
    let job = site.start(
        3,
        1,
        &["optimizers.default = { plugin = 'adagrad', params = { lr = 1, eps = 0 } }"],
    );
    let counter = Counter::new(job.trainer(0));
    counter.steps(3);
    let before = counter.value();

    let told = site.sateen("swap job default adagrad --param lr=4").succeeds();
    assert_contains(&told, "optimizer `default` is swapped at step 3 to adagrad");
    assert_contains(&told, "slots kept: sum\nslots fresh: none");
    assert_eq!(running(&job)["params"]["eps"], 0.0);
    counter.steps(1);
    assert_near(&[counter.value()], &[before + 2.0]);

    let told = site.sateen("swap job default rowwise-adagrad").succeeds();
    assert_contains(told, "kept: none\nslots fresh: sum\nslots dropped after the probation: sum");
    assert_eq!([&running(&job)["params"]["lr"], &running(&job)["params"]["eps"]], [0.01, 1e-10]);
    counter.steps(1);
    assert_near(&[counter.value()], &[before + 2.01]);

    let events = job.events("plugin-swapped");
    assert_eq!(
        json!([events[1]["from"], events[1]["plugin"], events[1]["step"]]),
        json!(["adagrad", "rowwise-adagrad", 4])
    );
    site.sateen(
        "swap job default adam --param betas=0.5,0.75 --param schedule=step --param decay_steps=5",
    )
    .succeeds();
    assert_eq!(running(&job)["params"]["betas"], json!([0.5, 0.75]));
}

#[test]
fn under_load_all_servers_switch_at_the_step_that_is_told_though_masters_die() {
    let site = Site::new();
    let job = site.start(3, 1, &[SGD]);
    let (counter, mut random) = (Counter::new(job.trainer(0)), fastrand::Rng::with_seed(1));
    counter.during(|| {
        for rate in 2..=21 {
            let (master, swap) =
                (job.master_pid(), site.spawn(&format!("swap job default sgd --param lr={rate}")));
            if rate % 5 == 0 {
                let (step, delay) = (counter.job.current_step().unwrap(), random.u64(..30));
                counter.job.wait_for_step(step + delay).unwrap();
                process::signal(master, Signal::KILL);
            }
            Outcome::of(swap).succeeds();
        }
    });
    let (steps, swaps) = (counter.job.current_step().unwrap(), job.events("plugin-swapped"));
    let added = swaps.iter().map(|swap| steps - swap["step"].as_u64().unwrap());
    assert_eq!((swaps.len(), counter.value()), (20, (steps + added.sum::<u64>()) as f32));
}

#[test]
fn a_swap_whose_master_and_command_die_as_it_prepares_is_completed() {
    let site = Site::new();
    site.copy(FAULTY, "mine.wasm");
    let job = site.start(
        2,
        1,
        &["coordination.heartbeat_timeout = '1h'", "optimizers.default.plugin = 'sgd'"],
    );
    let (counter, files) =
        (Counter::new(job.trainer(0)), || fs::read_dir(job.dir().plugins()).unwrap().count());
    let (before, paused) = (files(), process::Paused::new(job.pid("servers/1")));
    let mut swap = site.spawn("swap job default mine.wasm");
    until("the master to keep the plugin", || files() > before);
    swap.kill().and_then(|()| swap.wait()).unwrap();
    job.without_master(|| drop(paused));
    until("the swap", || running(&job)["plugin"] == "mine.wasm");
    counter.steps(2);
    assert_eq!((counter.value(), job.events("plugin-swapped").len()), (2.0, 1));
}

#[test]
fn a_swap_whose_slots_do_not_fit_changes_nothing() {
    let site = Site::new();
    let job =
        site.start(1, 1, &[SGD, "servers.memory = '512MiB'", "servers.reserved_memory = '500MiB'"]);
    let counter = Counter::new(job.trainer(0));
    counter.job.dense("wide", &[1_200_000], &vec![0.0; 1_200_000], "default").unwrap();
    site.sateen("swap job default adam")
        .exits(1, "nothing was swapped: dense tensor `wide` does not fit");
    // The table's first rows need memory at once, so the swap must have taken none.
    counter.steps(1);
    assert_eq!((counter.value(), &running(&job)["plugin"]), (1.0, &"sgd".into()));
    site.sateen("swap job default adagrad").succeeds();
}

#[test]
fn a_resume_goes_on_with_the_swapped_plugin_unless_the_job_file_has_changed() {
    let site = Site::new();
    site.copy("plugins/built/adam.wasm", "mine.wasm");
    let job = site.start(2, 1, &[SGD]);
    let counter = Counter::new(job.trainer(0));
    counter.steps(2);
    site.sateen("swap job default mine.wasm --param lr=0.5").succeeds();
    site.sateen("swap job placements.default spread").succeeds();
    fs::remove_file(site.path("mine.wasm")).unwrap();
    counter.steps(2);
    site.sateen("checkpoint save job saved").succeeds();
    counter.steps(2);
    job.complete();

    let job = site.start_with("--resume saved", 3, 1, &[SGD]);
    assert_eq!(
        [&running(&job)["plugin"], &job.status()["placements"]["default"]["plugin"]],
        ["mine.wasm", "spread"]
    );
    let trainer = job.trainer(0);
    let defaulted = trainer.optimizer("default").unwrap().defaulted;
    assert!(defaulted.contains("betas") && !defaulted.contains("lr"), "{defaulted:?}");
    Counter::new(trainer).steps(2);
    job.complete();
    assert_eq!(site.digest("checkpoints/000002-step-6"), site.digest("checkpoints/000001-step-6"));

    let resume = "run job.toml --detach --resume checkpoints";
    let told = site
        .sateen(&format!("{resume} --set optimizers.default.params.lr=2"))
        .exits(0, "replaces the swapped mine.wasm");
    assert_eq!(running(&job)["plugin"], "sgd", "{told}");
    site.sateen("stop --force job").succeeds();

    let digest = site.json("checkpoint inspect saved")["optimizers"]["default"]["digest"].clone();
    let held = format!(
        "saved/000001-step-4/{}.wasm",
        digest.as_str().unwrap().replace("sha256:", "plugin-")
    );
    site.copy("plugins/built/sgd.wasm", &held);
    site.sateen("checkpoint inspect saved").exits(2, &held);
    site.sateen("run job.toml --resume saved").exits(2, &held);
}

#[test]
fn a_handler_swaps_at_exactly_its_step_and_saves() {
    let site = Site::new();
    let early =
        handler(&site, "early", "Started", &["swap default sgd 10 30", "swap default sgd 100 60"]);
    let job =
        site.start(2, 1, &[SGD, &early, &handler(&site, "saver", r#"step\":30"#, &["checkpoint"])]);
    let counter = Counter::new(job.trainer(0));
    // It does not wait for the swaps that are still to come.
    site.sateen("checkpoint save job saved").succeeds();
    counter.steps(70);
    assert_eq!(counter.value(), 30.0 + 300.0 + 1000.0);
    until("the handler's checkpoint", || job.events("checkpoint-saved").len() >= 2);
    assert!(site.json("checkpoint inspect checkpoints")["step"].as_u64().unwrap() >= 30);
}

#[test]
fn a_swap_for_a_step_that_never_comes_holds_nothing_up() {
    let site = Site::new();
    let job =
        site.start(2, 1, &[SGD, &handler(&site, "h", "Started", &["swap default sgd 10 1000"])]);
    let counter = Counter::new(job.trainer(0));
    counter.steps(2);
    job.replace_master();
    site.sateen("swap job default sgd --param lr=2").succeeds();
    counter.steps(2);
    assert_eq!(counter.value(), 6.0);
    job.complete();
    assert_eq!(site.json("checkpoint inspect checkpoints")["step"], 4);
}

#[test]
fn a_shadow_run_compares_and_stores_nothing() {
    let site = Site::new();
    site.copy(FAULTY, "mine.wasm");
    let job = site.start(2, 1, &[SGD]);
    let counter = Counter::new(job.trainer(0));
    counter.job.table("unused", 4, "default", Init::Zeros).unwrap();
    site.sateen("swap job default adam --shadow --sample-for 10ms").exits(1, "got no gradient");
    counter.during(|| {
        let shadow =
            |rest: &str| site.sateen(&format!("swap job default {rest} --shadow --sample-for 2m"));
        let told = shadow("sgd --param lr=0.25 --param maximize=true").succeeds();
        assert_contains(&told, "updates of `scalars`: 0.250 times the size, at a cosine of -1.000");
        assert_contains(&told, "ns a value, against");
        assert_contains(&told, "faults: none");
        // Its sums grow, which they would not if each batch began from fresh slots.
        assert_contains(shadow("adagrad --param lr=1").succeeds(), "`scalars`: 0.22");
        shadow("mine.wasm --param fault=nan --param at=5").exits(1, "returned NaN in the weights");
    });
    assert_eq!(counter.value(), counter.job.current_step().unwrap() as f32);
    assert_eq!((job.events("plugin-swapped").len(), &running(&job)["plugin"]), (0, &"sgd".into()));
}

#[test]
fn no_bundled_optimizer_is_thrown_off_by_the_slots_of_another() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let trainer = job.trainer(0);
    let tensor = trainer.dense("dense", &[3], &[0.0; 3], "default").unwrap();
    let step =
        |gradient: &[f32]| tensor.push(gradient).and(trainer.step()).and(tensor.pull()).unwrap();
    let all = [
        "sgd --param lr=0.1 --param momentum=0.9",
        "rmsprop --param momentum=0.9",
        "adagrad",
        "rowwise-adagrad",
        "adam",
        "adamw",
        "ftrl",
        "lion",
    ];
    for (from, to) in
        all.iter().flat_map(|from| all.map(|to| (from, to))).filter(|(from, to)| *from != to)
    {
        site.sateen(&format!("swap job default {from}")).succeeds();
        let before = (0..20).fold(Vec::new(), |_, _| step(&[0.1; 3]));
        site.sateen(&format!("swap job default {to}")).succeeds();
        let after = step(&[0.0, 1e-4, 0.1]);
        let moves =
            Vec::from_iter(after.iter().zip(before).map(|(after, before)| (after - before).abs()));
        assert!(moves.iter().all(|&moved| moved < 0.2), "{from} to {to} moves by {moves:?}");
    }
}

#[test]
fn a_swap_that_waits_holds_up_no_other_and_no_step() {
    let site = Site::new();
    let nowhere = "placements.default = { plugin = 'prefer', params = { hosts = ['none'], required = true } }";
    let at_step =
        handler(&site, "h", "Started", &["swap default sgd 10 5", "swap default sgd fast 9999"]);
    let app =
        site.app(&format!("{SGD}\n{nowhere}\n{at_step}groups.g = {{ {GATED}, trainer = true }}"));
    until("the wrong rate to be refused", || app.events("action-failed").len() == 1);
    let waiting = site.spawn("swap job default sgd --param lr=2");
    site.sateen("swap job placements.default pack").succeeds();
    Outcome::of(waiting).succeeds();

    let (counter, files) =
        (Counter::new(app.connect("g/0")), || fs::read_dir(app.dir().plugins()).unwrap().count());
    let (before, shadow) = (files(), site.spawn("swap job default lion --shadow --sample-for 1h"));
    until("the shadow run", || files() > before);
    counter.steps(10);
    assert_eq!(counter.value(), 10.0 + 50.0);
    counter.during(|| Outcome::of(shadow).succeeds());
}

#[test]
fn swaps_that_are_overdue_keep_their_order_and_a_resume_repeats_none() {
    let site = Site::new();
    let plan = handler(
        &site,
        "h",
        "Started",
        &["swap default adam 0.5 3", "swap default sgd 2 1", "swap default adam 4 2"],
    );
    let job = site.start(2, 1, &[SGD, &plan]);
    let counter = Counter::new(job.trainer(0));
    job.without_master(|| counter.steps(5));
    until("the swaps", || job.events("plugin-swapped").len() == 3);
    let rates = job.events("plugin-swapped").into_iter().map(|it| it["params"]["lr"].clone());
    assert_eq!(Vec::from_iter(rates), [2.0, 4.0, 0.5]);
    job.complete();

    let job = site.start_with("--resume checkpoints", 2, 1, &[SGD, &plan]);
    until("the handler", || job.log("master").concat().matches("before the resume").count() == 3);
    assert!(job.events("plugin-swapped").is_empty());
}
