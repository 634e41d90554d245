//! What the page says of a job's state, and of its forms' commands.

use crate::harness::browser::Browser;
use crate::harness::process::Paused;
use crate::harness::{PATIENT, SGD, Site, assert_contains, until};
use crate::plugin::optimizers::FAULTY;
use crate::plugin::swap::Counter;

const ENTER: &str = "\u{e007}";

fn swap(page: &Browser, plugin: &str, params: &str, button: &str) {
    page.type_into("#swap [name=plugin]", plugin);
    page.type_into("#swap [name=params]", params);
    page.click(&format!("#swap button{button}"));
}

#[test]
#[ignore = "needs .ci/dashboard"]
fn a_job_that_stops_or_has_no_master_or_no_dashboard_does_not_look_as_if_it_ran() {
    let site = Site::new();
    let stubborn = "groups.slow = { command = ['sh', '-c', 'trap \"\" TERM; touch deaf; sleep 600'], stop_grace = '5m' }";
    let job = site.start(1, 1, &[SGD, stubborn]);
    let ui = site.ui("job");
    let page = Browser::open(&ui.url);
    page.await_text("#state", "running");
    until("it to ignore signals", || site.path("deaf").exists());
    let mut stop = site.spawn("stop job");
    page.await_text("#state", "stopping");
    assert_contains(site.sateen("status job").succeeds(), "job: stopping at step 0");
    assert_eq!(page.count("fieldset:disabled"), 2);
    site.sateen("stop job --force");
    stop.wait().unwrap();
    drop(job);

    let job = site.start(1, 1, &[SGD]);
    until("the forms", || page.count("fieldset:disabled") == 0);
    until("its record", || job.dir().status().unwrap().state.to_string() == "running");
    job.kill_supervision();
    page.await_text("#shards", "Without a master");
    page.await_text("[data-container='servers/0']", "running");
    drop(ui);
    page.await_text("#state", "unknown");
    assert_eq!([page.count("body.stale"), page.count("fieldset:disabled")], [1, 2]);
}

#[test]
#[ignore = "needs .ci/dashboard"]
fn a_forms_result_lasts_while_it_is_true_and_a_second_command_is_told_to_wait() {
    let site = Site::new();
    site.copy(FAULTY, "mine.wasm");
    let job = site.start(1, 1, &[SGD, PATIENT]);
    let (ui, counter) = (site.ui("job"), Counter::new(job.trainer(0)));
    let page = Browser::open(&ui.url);
    page.await_text("#state", "running");
    let paused = Paused::new(job.pid("servers/0"));
    swap(&page, "mine.wasm", "fault=trap at=2", "");
    page.click("#swap button");
    page.await_text("#swap output", "Wait for this command");
    drop(paused);
    page.await_text("#swap output", "is swapped");
    page.await_text("#swap output", "The second command was not sent");
    counter.during(|| page.await_text("#swap output", "is rolled back"));
    drop(counter);
    job.complete();
    let _next = site.start(1, 1, &[SGD]);
    until("no result", || page.count("#swap output:empty") == 1);
}

#[test]
#[ignore = "needs .ci/dashboard"]
fn enter_swaps_nothing_a_shadow_run_is_an_event_and_a_comma_gets_advice() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let (ui, counter) = (site.ui("job"), Counter::new(job.trainer(0)));
    let page = Browser::open(&ui.url);
    page.await_text("#state", "running");
    page.type_into("#swap [name=plugin]", &format!("adam{ENTER}"));
    assert_eq!(page.evaluate("document.activeElement.name"), "params");
    assert_eq!(page.count("#swap output:empty"), 1);

    swap(&page, "adam", "lr=0.01,eps=1e-8", "");
    page.await_text("#swap output", "a space between them");
    site.sateen("swap job default adam --param lr=0.01,eps=1e-8")
        .exits(2, "a `--param` of its own");
    counter.during(|| {
        swap(&page, "sgd", "lr=1e30", "[name=shadow]");
        page.await_text("#swap output", "e3");
    });
    page.await_text("#events", "sgd has run in the shadow of optimizer `default`");
    assert_contains(job.events("shadow-ran")[0]["result"].to_string(), "times the size");
    assert!(job.events("plugin-swapped").is_empty());
}
