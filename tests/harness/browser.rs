//! Headless Chromium, through its WebDriver.

use std::io::{self, BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread;

use rustix::process::{Pid, Signal, getuid, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;

use super::http::request;
use super::{eventually, until};

/// Elements are named by CSS selectors.
pub(crate) struct Browser {
    driver: Child,
    address: String,
    session: String,
    _home: TempDir,
}

impl Browser {
    pub(crate) fn open(url: &str) -> Self {
        let (home, mut driver) = (TempDir::new().unwrap(), Command::new("chromedriver"));
        driver.arg("--port=0").env("HOME", home.path()).env("TMPDIR", home.path());
        let driver = driver.process_group(0).stdout(Stdio::piped()).spawn();
        let mut driver = driver.expect("run this test with .ci/dashboard");
        let mut output = BufReader::new(driver.stdout.take().unwrap());
        let port = |line: io::Result<String>| {
            Some(line.ok()?.split_once("successfully on port ")?.1.trim_end_matches('.').to_owned())
        };
        let address = format!("127.0.0.1:{}", (&mut output).lines().find_map(port).unwrap());
        thread::spawn(move || io::copy(&mut output, &mut io::sink()));
        let mut browser = Self { driver, address, session: "/session".into(), _home: home };

        let mut flags = vec![
            "--headless",
            "--window-size=1400,1400",
            "--disable-dev-shm-usage",
            // It reaches nothing but loopback.
            "--disable-background-networking",
            "--disable-component-update",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        ];
        // It does not start as root otherwise.
        flags.extend(getuid().is_root().then_some("--no-sandbox"));
        let wanted =
            json!({"goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "ALL"}});
        let session = browser.call("", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.session = format!("/session/{}", session["sessionId"].as_str().unwrap());
        browser.go_to(url);
        browser
    }

    #[track_caller]
    fn call(&self, path: &str, body: Value) -> Value {
        let line = format!("POST {}{path}", self.session);
        request(&self.address, &line, &[], &body.to_string()).json(200)["value"].take()
    }

    pub(crate) fn go_to(&self, url: &str) {
        self.call("/url", json!({"url": url}));
    }

    pub(crate) fn set_width(&self, width: u32) {
        let params =
            json!({"width": width, "height": 900, "deviceScaleFactor": 1, "mobile": false});
        self.call(
            "/goog/cdp/execute",
            json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": params}),
        );
    }

    pub(crate) fn evaluate(&self, expression: &str) -> Value {
        self.call("/execute/sync", json!({"script": format!("return {expression}"), "args": []}))
    }

    pub(crate) fn count(&self, selector: &str) -> u64 {
        self.evaluate(&format!("document.querySelectorAll({selector:?}).length")).as_u64().unwrap()
    }

    #[track_caller]
    pub(crate) fn await_text(&self, selector: &str, expected: &str) {
        let text = format!("document.querySelector({selector:?})?.innerText ?? ''");
        until(&format!("{expected:?} in {selector}"), || {
            self.evaluate(&text).as_str().unwrap().contains(expected)
        });
    }

    /// Its path, once it is there.
    #[track_caller]
    fn find(&self, selector: &str) -> String {
        eventually(selector, || {
            let found = self.call("/elements", json!({"using": "css selector", "value": selector}));
            Some(format!("/element/{}", found[0].as_object()?.values().next()?.as_str()?))
        })
    }

    #[track_caller]
    pub(crate) fn click(&self, selector: &str) {
        self.call(&format!("{}/click", self.find(selector)), json!({}));
    }

    #[track_caller]
    pub(crate) fn type_into(&self, selector: &str, text: &str) {
        let field = self.find(selector);
        self.call(&format!("{field}/clear"), json!({}));
        self.call(&format!("{field}/value"), json!({"text": text}));
    }

    /// Since the last call: exceptions, failed requests, and whatever the page's policy has blocked.
    pub(crate) fn complaints(&self) -> Vec<String> {
        let all = self.call("/se/log", json!({"type": "browser"}));
        all.as_array().unwrap().iter().map(|it| it["message"].to_string()).collect()
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.driver), Signal::KILL);
        let _ = self.driver.wait();
    }
}
