//! The page in a real browser, and the metrics before Prometheus's own linter.

mod curves;
mod forms;

use std::io::Write;
use std::process::{Command, Stdio};

use sateen_client::{Address, Init, ModelOptions};

use crate::harness::browser::Browser;
use crate::harness::process::Paused;
use crate::harness::{Outcome, PATIENT, REPLICATED, SGD, Site, until};
use crate::plugin::swap::{Counter, running};
use crate::tools::figures::three_jobs;
use crate::tools::terminal::{HOSTILE, SPELLED_OUT, shouting};

/// How many of a chart's columns of pixels have the colour of its curve.
fn inked(browser: &Browser, chart: &str) -> u64 {
    let count = format!(
        "(canvas => {{
            const {{ data, width }} = canvas.getContext('2d').getImageData(0, 0, canvas.width, canvas.height);
            const columns = new Set();
            for (let at = 0; at < data.length; at += 4)
                if (data[at] == 0x3b && data[at + 2] == 0xdb) columns.add(at / 4 % width);
            return columns.size;
        }})(document.querySelector('{chart} canvas'))"
    );
    browser.evaluate(&count).as_u64().unwrap()
}

#[test]
#[ignore = "needs .ci/dashboard"]
fn a_job_is_watched_scaled_and_swapped_from_the_page() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, REPLICATED, PATIENT]);
    let (ui, counter) = (site.ui("job"), Counter::new(job.trainer(0)));
    let page = Browser::open(&ui.url);
    page.await_text("#state", "running");
    assert_eq!(page.evaluate("location.search"), "");
    for (loss, shown) in [(0.75, "0.7500"), (0.5, "0.5000")] {
        counter.steps(10);
        counter.job.report(&[("loss", loss)]).unwrap();
        page.await_text("#figures", shown);
        until("its sample", || {
            ui.get("/page/curves?metric=loss")["value"].as_array().unwrap().contains(&loss.into())
        });
    }
    page.await_text("#figures", "step\n20");
    // The axis grows with time, so the curve must too.
    let mut loss = 0.5;
    until("the curves", || {
        loss *= 0.99;
        counter.job.report(&[("loss", loss)]).unwrap();
        inked(&page, "#metric-chart") > 5 && inked(&page, "#rate-chart") > 100
    });
    page.click("[data-container='servers/1']");
    page.await_text("#log", "serving on");
    page.await_text("[data-container='servers/1']", "MiB");

    // The move cannot end until this server wakes.
    job.recovered();
    let paused = Paused::new(job.pid("servers/0"));
    page.click("#scale option[value=servers]");
    page.type_into("#scale [name=instances]", "3");
    page.click("#scale button");
    until("a shard on its way", || page.count(".map .arriving") > 0);
    page.await_text("#state", "scaling out");
    drop(paused);
    page.await_text("#scale output", "scaled `servers` from 2 to 3");
    let owned = || {
        Vec::from_iter(
            (1..=3).map(|it| page.count(&format!(".map > div:nth-of-type({it}) .owned"))),
        )
    };
    until("the new map", || owned() == job.shards("owned") && owned()[2] > 0);

    page.type_into("#swap [name=plugin]", "sgd");
    page.type_into("#swap [name=params]", "rate=2");
    page.click("#swap button");
    page.await_text("#swap output", "`rate`");
    assert!(matches!(&page.complaints()[..], [refused] if refused.contains("400")));
    page.type_into("#swap [name=params]", "lr=2 momentum=0");
    page.click("#swap button");
    page.await_text("#plugins", "lr=2");
    assert_eq!(running(&job)["params"]["lr"], 2.0);
    counter.steps(1);
    assert_eq!(counter.value(), 22.0);

    job.kill("servers/1");
    job.recovered();
    drop(counter);
    job.complete();
    page.go_to(&ui.url);
    page.await_text("#state", "completed");
    for mark in ["swap", "scale", "failure"] {
        until(mark, || page.count(&format!("#rate-chart .pin.{mark}")) > 0);
    }
    assert_eq!([page.count("fieldset:disabled"), page.count(".map .owned")], [2, 64]);
    let is_own = "it => it.name.startsWith(location.origin)";
    assert_eq!(
        page.evaluate(&format!("performance.getEntriesByType('resource').every({is_own})")),
        true
    );
    assert_eq!(page.complaints(), [""; 0]);
}

#[test]
#[ignore = "needs .ci/dashboard"]
fn three_jobs_each_get_their_sentence_on_the_page() {
    three_jobs(|site, _, kind, words| {
        let ui = site.ui("job");
        let _follower = ModelOptions::default()
            .follow(&Address::Within(site.home().path().into(), "job".into()))
            .unwrap();
        let page = Browser::open(&ui.url);
        page.await_text("#bottleneck", words);
        page.await_text("#trainers", "follows at step");
        page.await_text("#tables", "200");
        page.await_text("#shards", " of ");
        page.photograph(kind);
        assert_eq!(page.complaints(), [""; 0]);
    });
}

#[test]
#[ignore = "needs .ci/dashboard"]
fn foreign_text_stays_text_in_the_page_which_fits_a_phone() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, shouting(&site)]);
    let (ui, trainer) = (site.ui("job"), job.trainer(0));
    trainer.report(&[(HOSTILE, 1.0), (&"long".repeat(60), f64::NAN)]).unwrap();
    trainer.table(HOSTILE, 1, "default", Init::Zeros).unwrap();
    let page = Browser::open(&format!("http://{}", ui.address));
    page.await_text("#problem", "with its token");
    page.go_to(&ui.url);
    page.complaints();
    page.click("[data-container='loud/0']");
    for place in ["#log", "#events", "#figures", "#metric", "#nodes", "#tables"] {
        page.await_text(place, SPELLED_OUT);
    }
    assert_eq!((page.count("img"), page.evaluate("document.title")), (1, "job · Sateen".into()));
    assert!(page.complaints().iter().all(|it| it.contains("401")));
    page.set_size(360, 900);
    until("the page to fit", || {
        page.evaluate("document.documentElement.scrollWidth <= 360") == true
    });
}

#[test]
#[ignore = "needs .ci/dashboard"]
fn promtool_accepts_the_metrics_of_a_running_and_of_a_finished_job() {
    let site = Site::new();
    let job = site.start(
        2,
        1,
        &[
            SGD,
            "servers.memory = '1GiB'",
            "servers.shards = 2",
            "handlers.h.plugin = 'circuit-breaker'",
        ],
    );
    let ui = site.ui("job");
    let trainer = job.trainer(0);
    trainer.report(&[(HOSTILE, 1.0), ("camelCase ms\n", f64::NAN)]).unwrap();
    for number in 0..4096 {
        trainer.table(&format!("{HOSTILE}'\\{number}"), 1, "default", Init::Zeros).unwrap();
    }
    let _follower = ModelOptions::default()
        .follow(&Address::Within(site.home().path().into(), "job".into()))
        .unwrap();
    job.once("all figures", |it| {
        let count = |key: &str| it[key].as_object().unwrap().len();
        (count("parameters"), count("followers")) == (4096, 1) && it["bottleneck"].is_object()
    });
    let running = ui.metrics();
    assert_eq!(running.matches("\nsateen_table_rows{").count(), 4096);
    drop(trainer);
    job.complete();
    let check = |metrics: &str| {
        let mut promtool = Command::new("promtool");
        promtool.args(["check", "metrics"]).stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut promtool = promtool.spawn().expect("run this test with .ci/dashboard");
        promtool.stdin.take().unwrap().write_all(metrics.as_bytes()).unwrap();
        Outcome::of(promtool)
    };
    check(&running).succeeds();
    check(&ui.metrics()).succeeds();
    check(&running.replace("_total", "")).exits(3, "_total");

    // This job has all that there is, and the manual lists it.
    let manual =
        std::fs::read_to_string(crate::harness::in_repository("docs/monitoring.md")).unwrap();
    let names = running.lines().filter_map(|it| it.strip_prefix("# TYPE ")?.split(' ').next());
    let listed = manual.lines().filter_map(|it| it.strip_prefix("| `")?.split('`').next());
    assert_eq!(
        Vec::from_iter(names),
        Vec::from_iter(listed.filter(|it| it.starts_with("sateen_")))
    );
}
