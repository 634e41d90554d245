//! Headless Chromium, through its WebDriver.

use std::io::{self, BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::thread;

use fantoccini::elements::Element;
use fantoccini::error::CmdError;
use fantoccini::{Client, ClientBuilder, Locator};
use hyper_util::client::legacy::connect::HttpConnector;
use rustix::process::{Pid, Signal, getuid, kill_process_group};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::runtime::{Builder, Runtime};

use super::http::request;
use super::{PATIENCE, until};

/// Elements are named by CSS selectors.
pub(crate) struct Browser {
    client: Client,
    runtime: Runtime,
    driver: Driver,
}

/// It ends with all of its browser's processes when this is dropped.
struct Driver {
    process: Child,
    address: String,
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
        let driver = Driver { process: driver, address, _home: home };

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
        let runtime = Builder::new_current_thread().enable_all().build().unwrap();
        let mut builder = ClientBuilder::new(HttpConnector::new());
        let builder = builder.capabilities(wanted.as_object().unwrap().clone());
        let client = runtime.block_on(builder.connect(&format!("http://{}", driver.address)));
        let browser = Self { client: client.unwrap(), runtime, driver };
        browser.go_to(url);
        browser
    }

    #[track_caller]
    fn run<T>(&self, command: impl Future<Output = Result<T, CmdError>>) -> T {
        self.runtime.block_on(command).unwrap()
    }

    /// For Chromium's own commands, which are no part of WebDriver.
    #[track_caller]
    fn call(&self, path: &str, body: Value) -> Value {
        let line = format!("POST /session/{}{path}", self.run(self.client.session_id()).unwrap());
        request(&self.driver.address, &line, &[], &body.to_string()).json(200)["value"].take()
    }

    pub(crate) fn go_to(&self, url: &str) {
        self.run(self.client.goto(url));
    }

    pub(crate) fn set_size(&self, width: u32, height: u32) {
        let params =
            json!({"width": width, "height": height, "deviceScaleFactor": 1, "mobile": false});
        self.call(
            "/goog/cdp/execute",
            json!({"cmd": "Emulation.setDeviceMetricsOverride", "params": params}),
        );
    }

    pub(crate) fn evaluate(&self, expression: &str) -> Value {
        self.run(self.client.execute(&format!("return {expression}"), Vec::new()))
    }

    pub(crate) fn count(&self, selector: &str) -> u64 {
        self.run(self.client.find_all(Locator::Css(selector))).len() as u64
    }

    #[track_caller]
    pub(crate) fn await_text(&self, selector: &str, expected: &str) {
        let text = format!("document.querySelector({selector:?})?.innerText ?? ''");
        until(&format!("{expected:?} in {selector}"), || {
            self.evaluate(&text).as_str().unwrap().contains(expected)
        });
    }

    #[track_caller]
    fn find(&self, selector: &str) -> Element {
        self.run(self.client.wait().at_most(PATIENCE).for_element(Locator::Css(selector)))
    }

    #[track_caller]
    pub(crate) fn click(&self, selector: &str) {
        self.run(self.find(selector).click());
    }

    #[track_caller]
    pub(crate) fn type_into(&self, selector: &str, text: &str) {
        let field = self.find(selector);
        self.run(field.clear());
        self.run(field.send_keys(text));
    }

    /// Moves a mouse to the middle of an element, or taps there.
    pub(crate) fn point_at(&self, selector: &str, is_tap: bool) {
        let middle = format!(
            "(it => (it.scrollIntoView({{block: 'center'}}), it.getBoundingClientRect()))(document.querySelector({selector:?})).toJSON()"
        );
        let place = self.evaluate(&middle);
        let [x, y] = [["x", "width"], ["y", "height"]].map(|[at, size]| {
            (place[at].as_f64().unwrap() + place[size].as_f64().unwrap() / 2.0) as u32
        });
        let mut actions = vec![json!({"type": "pointerMove", "x": x, "y": y})];
        let press = ["pointerDown", "pointerUp"].map(|it| json!({"type": it, "button": 0}));
        actions.extend(press.into_iter().filter(|_| is_tap));
        let kind = if is_tap { "touch" } else { "mouse" };
        let pointer = json!({"type": "pointer", "id": kind, "parameters": {"pointerType": kind}, "actions": actions});
        self.call("/actions", json!({"actions": [pointer]}));
    }

    /// Saves the page, wide and narrow, in the folder that `SCREENSHOTS` names, if it names one.
    pub(crate) fn photograph(&self, name: &str) {
        let Some(folder) = std::env::var_os("SCREENSHOTS") else { return };
        for width in [390, 1400] {
            self.set_size(width, 1400);
            until("the charts", || {
                self.evaluate("document.querySelector('.chart').clientWidth == document.querySelector('.uplot').clientWidth") == true
            });
            let file = std::path::Path::new(&folder).join(format!("{name}-{width}.png"));
            std::fs::write(file, self.run(self.client.screenshot())).unwrap();
        }
    }

    /// Since the last call: exceptions, failed requests, and whatever the page's policy has blocked.
    pub(crate) fn complaints(&self) -> Vec<String> {
        let all = self.call("/se/log", json!({"type": "browser"}));
        all.as_array().unwrap().iter().map(|it| it["message"].to_string()).collect()
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        let _ = kill_process_group(Pid::from_child(&self.process), Signal::KILL);
        let _ = self.process.wait();
    }
}
