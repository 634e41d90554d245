//! The HTTP routes of `sateen ui`.

use serde_json::{Value, json};

use crate::harness::http::request;
use crate::harness::{IDLE, REPLICATED, SGD, Site, assert_contains, eventually, until};
use crate::plugin::optimizers::FAULTY;
use crate::plugin::swap::{Counter, running};

const ROUTES: [&str; 7] = [
    "GET /api/status",
    "GET /api/events",
    "POST /api/scale",
    "POST /api/swap",
    "GET /metrics",
    "GET /page/curves",
    "GET /page/log?group=master&instance=0",
];

/// The value of the first line that has `name` and `label`.
fn sample(metrics: &str, name: &str, label: &str) -> Option<f64> {
    let is_it = |line: &&str| line.starts_with(&format!("{name}{{")) && line.contains(label);
    metrics.lines().find(is_it)?.rsplit(' ').next()?.parse().ok()
}

#[test]
fn every_route_needs_the_token_and_refuses_other_pages() {
    let site = Site::new();
    let app = site.app(&format!("[groups.idle]\n{IDLE}"));
    let (ui, scale) = (site.ui("job"), r#"{"group": "idle", "instances": 2}"#);
    assert!(ui.address.starts_with("127.0.0.1:"));
    let wrong = format!("Authorization: Bearer {}", app.dir().token().unwrap().text());
    let cookie = format!("Cookie: token={}", ui.token);
    for route in ROUTES {
        for headers in [&[][..], &[&*wrong], &["Authorization: Bearer "], &[&*cookie]] {
            assert_eq!(request(&ui.address, route, headers, scale).status, 401, "{route}");
        }
        for foreign in [
            "Origin: http://example.test",
            "Origin: http://127.0.0.1:1",
            "Origin: null",
            "Sec-Fetch-Site: same-site",
            "Host: localhost.example.test",
        ] {
            assert_eq!(ui.send(route, &[foreign], scale).status, 403, "{route} {foreign}");
        }
    }
    assert_eq!(app.status()["groups"]["idle"]["expected"], 1);

    let by_query = request(&ui.address, &format!("GET /api/status?token={}", ui.token), &[], "");
    assert_eq!(by_query.json(200)["name"], "job");
    let tunnel = ["Host: localhost:9", "Origin: http://localhost:9"];
    assert_eq!(ui.send("POST /api/scale", &tunnel, scale).status, 200);
    let page = request(&ui.address, "GET /", &[], "");
    assert_contains(&page.head, "default-src 'self'");
    assert_contains(&by_query.head, r#""cache-control": "no-store""#);
    assert!(page.status == 200 && !page.head.contains("access-control"));
}

#[test]
fn a_job_is_scaled_and_swapped_and_its_metrics_follow() {
    let site = Site::new();
    site.copy(FAULTY, "mine.wasm");
    let job = site.start(2, 1, &[SGD, REPLICATED, "handlers.h.plugin = 'circuit-breaker'"]);
    let (ui, counter) = (site.ui("job"), Counter::new(job.trainer(0)));
    counter.steps(3);
    counter.job.report(&[("loss", 0.25)]).unwrap();

    let scaled = ui.post("/api/scale", json!({"group": "servers", "instances": 4}));
    assert_eq!(scaled.json(200), json!({"result": "scaled `servers` from 2 to 4"}));
    let map = ui.get("/api/status")["shards"]["map"].take();
    let owned_by =
        |id: u32| map.as_array().unwrap().iter().filter(|it| it["copies"][0] == id).count();
    assert_eq!(Vec::from_iter((0..4).map(|id| owned_by(id) as u64)), job.shards("owned"));

    let swap =
        json!({"name": "default", "plugin": "mine.wasm", "params": {"fault": "trap", "at": 5}});
    ui.post("/api/swap", swap).json(200);
    counter.steps(10);
    until("the rollback", || !job.events("plugin-rolled-back").is_empty());
    ui.post(
        "/api/swap",
        json!({"name": "default", "plugin": "adam", "params": {"betas": [0.5, 0.75]}}),
    )
    .json(200);
    assert_eq!(running(&job)["params"]["betas"], json!([0.5, 0.75]));
    assert_eq!(counter.value(), 13.0);

    let optimizer = r#"role="optimizer",name="default""#;
    let metrics = eventually("the servers' reports", || {
        Some(ui.metrics())
            .filter(|it| sample(it, "sateen_plugin_calls_total", optimizer) >= Some(13.0))
    });
    for (name, label, value) in [
        ("sateen_step", r#"sateen_job="job""#, 13.0),
        ("sateen_job_state", "running", 1.0),
        ("sateen_job_state", "failed", 0.0),
        ("sateen_reported_value", "loss", 0.25),
        ("sateen_group_instances", r#"group="servers",state="running""#, 4.0),
        ("sateen_plugin_info", r#"plugin="adam""#, 1.0),
        ("sateen_plugin_faults_total", optimizer, 1.0),
        ("sateen_plugin_faults_total", r#"role="placement",name="default""#, 0.0),
    ] {
        assert_eq!(sample(&metrics, name, label), Some(value), "{name} in {metrics}");
    }
    for role in ["optimizer", "placement", "handler"] {
        assert!(sample(&metrics, "sateen_plugin_call_seconds_total", role) > Some(0.0), "{role}");
    }

    let events = ui.get("/api/events");
    let last =
        events.as_array().unwrap().iter().rfind(|it| it["kind"] == "plugin-swapped").unwrap();
    assert_contains(&last["text"], "to adam");
    assert_eq!(
        ui.get(&format!("/api/events?after={}", last["number"].as_u64().unwrap() - 1))[0],
        *last
    );
}

#[test]
fn a_wrong_request_is_told_why_and_changes_nothing() {
    let site = Site::new();
    let (job, ui) = (site.start(1, 1, &[SGD]), site.ui("job"));
    let huge = " ".repeat((1 << 20) + 1);
    for (route, body, status, why) in [
        ("POST /api/scale", "", 400, "JSON is wrong"),
        ("POST /api/scale", r#"{"group": "servers", "instances": -1}"#, 400, "column 36"),
        ("POST /api/scale", r#"{"group": "servers", "size": 2}"#, 400, "`size`"),
        ("POST /api/scale", r#"{"group": "server", "instances": 2}"#, 400, "`servers`"),
        ("POST /api/scale", &huge, 413, "1048576 bytes"),
        ("POST /api/swap", r#"{"name": "default", "plugin": "adan"}"#, 400, "`adam`"),
        (
            "POST /api/swap",
            r#"{"name": "default", "plugin": "sgd", "params": {"lr": null}}"#,
            400,
            "`lr`",
        ),
        ("GET /api/scale", "", 405, "GET"),
        ("GET /api/events?after=x", "", 400, "`after`"),
        ("GET /page/log?group=..&instance=0", "", 400, "`group`"),
        ("GET /api/other", "", 404, "/api/other"),
    ] {
        assert_contains(&ui.send(route, &[], body).json(status)["error"], why);
    }
    assert!(job.events("plugin-swapped").is_empty() && job.events("scale-finished").is_empty());
    site.sateen("ui other").exits(2, "no job `other`");
    site.sateen("ui job --token-file job.toml").exits(2, "64 hexadecimal digits");
    let port = ui.address.rsplit(':').next().unwrap();
    site.sateen(&format!("ui job --port {port}"))
        .exits(1, &format!("cannot listen on {}", ui.address));
}

#[test]
fn it_outlasts_a_master_and_the_job_and_follows_the_next_run() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let (ui, counter) = (site.ui("job --token-file token"), Counter::new(job.trainer(0)));
    assert_eq!(site.ui("job --token-file token").token, ui.token);
    let losses = || {
        let mut all: Vec<Value> =
            serde_json::from_value(ui.get("/page/curves?metric=loss")["value"].take()).unwrap();
        all.retain(Value::is_number);
        all.dedup();
        all
    };
    counter.steps(2);
    counter.job.report(&[("loss", 0.5)]).unwrap();
    until("a sample", || losses() == [0.5]);
    let calls = || ui.get("/api/status")["plugin_usage"]["placements.default"]["calls"].take();
    let recorded =
        || std::fs::read_to_string(job.dir().status_file()).unwrap().parse::<Value>().unwrap();
    until("the status to be recorded", || recorded().to_string().contains(r#""calls":2,"#));
    job.replace_master();
    until("the next master", || ui.get("/api/status")["master"]["epoch"] == 2);
    assert_eq!(calls(), 2);

    counter.steps(3);
    counter.job.report(&[("loss", 0.25)]).unwrap();
    drop(counter);
    job.complete();
    assert_eq!(losses(), [0.5, 0.25]);
    assert_eq!(ui.get("/page/curves")["step"].as_array().unwrap().last().unwrap(), 5);
    assert_eq!(ui.get("/api/status"), job.status());
    let refused = ui.post("/api/scale", json!({"group": "servers", "instances": 2}));
    assert_contains(&refused.json(409)["error"], "is not running");

    let _next = site.start(1, 1, &[SGD]);
    assert!(losses().is_empty());
    assert!(!ui.get("/api/events").to_string().contains("master-changed"));
}

#[test]
fn the_failure_of_a_job_is_trouble() {
    let site = Site::new();
    site.write("job.toml", "name = 'job'\ngroups.a = { command = ['false'], max_restarts = 0 }");
    site.sateen("run job.toml").exits(1, "failed");
    let events = site.ui("job").get("/api/events");
    let failure = events.as_array().unwrap().iter().find(|it| it["kind"] == "job-failed");
    assert_eq!(failure.unwrap()["trouble"], true);
}

#[test]
fn events_are_served_from_further_back_than_those_in_memory() {
    let site = Site::new();
    let job = site.app("groups.brief = { command = ['true'], instances = 150 }");
    job.wait().succeeds();
    let ui = site.ui("job");
    let numbers = |route: &str| {
        Vec::from_iter(ui.get(route).as_array().unwrap().iter().map(|it| it["number"].clone()))
    };
    let all = numbers("/api/events");
    assert!(all.len() > 300 && all == Vec::from_iter(1..=all.len()), "{all:?}");
    for after in [5, all.len() - 256, all.len() - 255, all.len()] {
        assert_eq!(numbers(&format!("/api/events?after={after}")), all[after..]);
    }
}
