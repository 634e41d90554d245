//! The page's curves, their marks, and its log.

use std::thread::sleep;
use std::time::Duration;

use serde_json::Value;

use super::inked;
use crate::harness::browser::Browser;
use crate::harness::{PATIENT, SGD, Site, until};
use crate::plugin::swap::Counter;
use crate::tools::figures::beside;

const VALUE: &str = "#metric-chart .u-series:nth-child(2) .u-value";

#[test]
#[ignore = "needs .ci/dashboard"]
fn a_loss_that_was_not_finite_is_shown_and_a_value_holds_until_the_next() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let (ui, trainer) = (site.ui("job"), job.trainer(0));
    trainer.report(&["a", "b", "c", "d", "e", "loss"].map(|it| (it, 0.5))).unwrap();
    let page = Browser::open(&ui.url);
    // One report is a line, and both a mouse and a finger find its value anywhere on that.
    until("a line", || inked(&page, "#metric-chart") > 400);
    page.point_at("#metric-chart .u-over", true);
    page.await_text(VALUE, "0.5000");
    page.go_to(&ui.url);
    page.await_text(VALUE, "-");
    until("the line", || inked(&page, "#metric-chart") > 400);
    page.point_at("#metric-chart .u-over", false);
    page.await_text(VALUE, "0.5000");

    trainer.report(&[("loss", f64::NAN), ("z", f64::INFINITY)]).unwrap();
    page.await_text("#figures", "loss\nnot finite\nz\nnot finite");
    page.await_text("#broken", "not finite");
    trainer.report(&[("loss", 0.25)]).unwrap();
    let curve = || ui.get("/page/curves?metric=loss")["value"].as_array().unwrap().clone();
    until("the next value", || curve().ends_with(&[0.25.into(), 0.25.into()]));
    let mut values = curve();
    values.dedup();
    assert!(values.ends_with(&[0.5.into(), Value::Null, 0.25.into()]), "{values:?}");
    page.await_text("#figures", "0.2500");
    page.await_text("#broken", "not finite");
    page.photograph("not-finite");
}

#[test]
#[ignore = "needs .ci/dashboard"]
fn slow_steps_have_a_steady_rate_also_under_a_new_master() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, PATIENT]);
    let (ui, counter) = (site.ui("job"), Counter::new(job.trainer(0)));
    let page = Browser::open(&ui.url);
    let rate = || {
        let shown = page.evaluate("document.querySelectorAll('#figures dd')[1]?.innerText ?? ''");
        shown.as_str().unwrap().parse::<f64>().unwrap_or(0.0)
    };
    let step = || {
        sleep(Duration::from_secs(2));
        counter.steps(1);
    };
    beside(step, || {
        until("some steps", || job.step() >= 4);
        job.replace_master();
        until("more steps", || job.step() >= 6);
        until("the rate", || (0.3..0.6).contains(&rate()));
    });
    let curves = ui.get("/page/curves");
    let points = curves["step"].as_array().unwrap().iter().zip(curves["rate"].as_array().unwrap());
    let rates =
        Vec::from_iter(points.filter(|it| it.0.as_u64() >= Some(3)).map(|it| it.1.as_f64()));
    assert!(
        rates.len() > 5 && rates.iter().all(|it| (Some(0.1)..Some(0.8)).contains(it)),
        "{curves}"
    );
}

#[test]
#[ignore = "needs .ci/dashboard"]
fn marks_of_one_moment_can_all_be_read_and_a_log_stands_still_under_its_reader() {
    let site = Site::new();
    let chatty = "groups.chatty.command = ['sh', '-c', 'n=0; while :; do seq $n $((n += 200)); sleep 0.1; done']";
    let job = site.start(1, 1, &[SGD, chatty]);
    let ui = site.ui("job");
    for command in [
        "swap job default sgd --param lr=2",
        "swap job default sgd --param lr=3",
        "scale job servers=2",
    ] {
        site.sateen(command).succeeds();
    }
    let page = Browser::open(&ui.url);
    page.set_size(360, 900);
    until("the swaps to share a pin", || page.count("#rate-chart .pin") == 2);
    for (pin, words) in [("swap", &["lr=2", "lr=3"][..]), ("scale", &["from 1 to 2"])] {
        until(pin, || {
            page.point_at(&format!("#rate-chart .pin.{pin}"), true);
            let caption = page.evaluate("document.querySelector('#rate-chart .caption').innerText");
            words.iter().all(|it| caption.as_str().unwrap().contains(it))
        });
    }

    page.await_text("#logged", "chatty/0");
    page.evaluate("document.querySelector('#log').scrollTop = -500");
    until("it to stand", || page.count("#held:not([hidden])") == 1);
    let (log, looks) = (
        "document.querySelector('#log').textContent",
        "performance.getEntriesByType('resource').length",
    );
    let before = page.evaluate(log);
    page.evaluate("performance.clearResourceTimings()");
    until("more looks", || page.evaluate(looks).as_u64() > Some(8));
    assert_eq!(page.evaluate(log), before);
    page.evaluate("document.querySelector('#log').scrollTop = 0");
    until("it to follow", || page.evaluate(log) != before);
    drop(job);
}
