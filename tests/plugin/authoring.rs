//! `sateen plugin`. What builds a plugin is ignored by default, since it needs the Wasm target.

use std::env;
use std::process::Command;

use crate::harness::{Outcome, SGD, Site, assert_contains, in_repository, until};
use crate::plugin::optimizers::FAULTY;
use crate::plugin::swap::{Counter, running};

#[test]
fn every_bundled_plugin_passes_its_checks() {
    let site = Site::new();
    let list = site.sateen("plugin list").succeeds();
    let names = Vec::from_iter(list.lines().skip(1).filter_map(|line| line.split(' ').next()));
    assert_eq!(names.len(), 14);
    for name in names {
        let needed = if name == "prefer" { "--param racks=r2" } else { "" };
        assert_contains(
            site.sateen(&format!("plugin test {name} {needed}")).succeeds(),
            "determinism",
        );
    }
    site.sateen("plugin test rmsprop --param centered=true --param momentum=0.5").succeeds();
    assert_contains(site.sateen("plugin inspect rowwise-adagrad").succeeds(), "sum (per row)");
}

#[test]
fn each_check_can_fail() {
    let site = Site::new();
    site.copy(FAULTY, "mine.wasm");
    site.copy("tests/fixtures/plugins/faulty-handler.wasm", "handler.wasm");
    site.copy("tests/fixtures/plugins/faulty-placement.wasm", "policy.wasm");
    site.copy("examples/plugins/scenario.toml", "scenario.toml");
    for (arguments, check) in [
        ("adagrad --param eps=0", "limits"),
        ("mine.wasm --param fault=stateful", "determinism"),
        ("mine.wasm --param fault=batch-wide", "batch cuts"),
        ("mine.wasm --param fault=no-tail", "odd lengths"),
        ("sgd --param lr=0", "convergence"),
        ("mine.wasm --param fault=trap --param at=9", "speed"),
        ("handler.wasm --param on=Timer --param do=trap", "timer"),
        ("policy.wasm --param fault=trap", "servers/0"),
        ("prefer --param hosts=large --param required=true --scenario scenario.toml", "workers/0"),
    ] {
        let outcome = site.sateen(&format!("plugin test {arguments}"));
        let failed =
            outcome.out.lines().any(|line| line.starts_with(check) && line.contains("FAILED"));
        assert!(failed && outcome.code == Some(1), "{arguments}: {outcome:?}");
    }
    site.write("scenario.toml", "nodes = []\ncontainers = [{ grup = 'g' }]");
    site.sateen("plugin test pack --scenario scenario.toml").exits(2, "line 2");
}

#[test]
fn new_overwrites_nothing_and_build_says_how_to_get_the_target() {
    let site = Site::new();
    site.sateen("plugin new optimizer mine").succeeds();
    site.sateen("plugin new handler mine").exits(2, "is no empty folder");
    site.sateen("plugin new trainer other").exits(2, "optimizer, placement, handler");
    site.sateen("plugin build other").exits(2, "has no Cargo.toml");
    let build = site.command("plugin build mine").env("PATH", "").env_remove("RUSTC").spawn();
    Outcome::of(build.unwrap()).exits(1, "rustup target add wasm32-unknown-unknown");
}

/// With the compiler that `cargo xtask generate` has installed.
fn with_tools(mut command: Command) -> String {
    let path =
        format!("{}:{}", in_repository("target/tools/bin").display(), env::var("PATH").unwrap());
    command.env("PATH", path).env("CARGO_TARGET_DIR", in_repository("plugins/target"));
    let output = command.env_remove("RUSTC").stdout(std::process::Stdio::piped()).spawn();
    Outcome::of(output.unwrap()).succeeds()
}

fn build(site: &Site, folder: &str) -> String {
    with_tools(site.command(&format!("plugin build {folder}"))).lines().last().unwrap().to_owned()
}

#[test]
#[ignore = "needs `cargo xtask generate`"]
fn a_new_plugin_of_each_kind_is_swapped_in_with_four_commands() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, "handlers.h.plugin = 'circuit-breaker'"]);
    let counter = Counter::new(job.trainer(0));
    for (kind, name) in [
        ("optimizer", "default --param lr=2"),
        ("placement", "placements.default"),
        ("handler", "h"),
    ] {
        site.sateen(&format!("plugin new {kind} my-{kind}")).succeeds();
        let file = build(&site, &format!("my-{kind}"));
        assert!(file.ends_with(&format!("my-{kind}/my-{kind}.wasm")));
        site.sateen(&format!("plugin test {file}")).succeeds();
        site.sateen(&format!("swap job {name} {file}")).succeeds();
    }
    counter.steps(3);
    assert_eq!(counter.value(), 6.0);

    let mut cargo = Command::new("cargo");
    cargo.args(["test", "--release"]).current_dir(site.path("my-optimizer"));
    assert_contains(with_tools(cargo), "1 passed");
}

#[test]
#[ignore = "needs `cargo xtask generate`"]
fn the_examples_work() {
    let (site, examples) = (Site::new(), in_repository("examples/plugins"));
    let examples = examples.display();
    let [optimizer, policy, handler] =
        ["adabelief", "balance", "plateau"].map(|it| build(&site, &format!("{examples}/{it}")));
    for arguments in
        [&optimizer, &handler, &format!("{policy} --scenario {examples}/scenario.toml")]
    {
        site.sateen(&format!("plugin test {arguments}")).succeeds();
    }
    let params = format!("plugin = '{optimizer}', step = 5, patience = 20, every = '10ms'");
    let job = site.start(
        2,
        1,
        &[SGD, &format!("handlers.h = {{ plugin = '{handler}', params = {{ {params} }} }}")],
    );
    let counter = Counter::new(job.trainer(0));
    counter.job.report(&[("loss", 1.0)]).unwrap();
    counter.during(|| until("a halving", || job.events("plugin-swapped").len() >= 2));
    let swaps = job.events("plugin-swapped");
    assert_eq!([&swaps[0]["step"], &swaps[1]["params"]["lr"]], [5.0, 0.005]);
    assert_eq!(running(&job)["plugin"], optimizer);
    until("its checkpoint", || !job.events("checkpoint-saved").is_empty());
}
