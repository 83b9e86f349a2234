use std::net::{SocketAddr, TcpStream};
use std::process::{Command, Stdio};

use pagepass_testkit::{Daemon, eventually, free_address, is_root};
use serde_json::{Value, json};

use super::Client;

/// Headless Chromium, driven over WebDriver. Needs `chromedriver`.
pub struct Browser {
    address: SocketAddr,
    session: String,
    _driver: Daemon,
    /// For the profile, which the driver is killed too soon to remove.
    _scratch: tempfile::TempDir,
}

impl Browser {
    /// It accepts any certificate.
    pub fn start(flags: &[&str]) -> Self {
        let (address, scratch) = (free_address(), tempfile::tempdir().unwrap());
        let driver = Daemon::start(
            Command::new("chromedriver")
                .arg(format!("--port={}", address.port()))
                .env("TMPDIR", scratch.path())
                .stdout(Stdio::null()),
        );
        eventually("chromedriver listens", || TcpStream::connect(address).is_ok());
        let mut args = vec![
            "--headless",
            "--disable-gpu",
            "--disable-quic",
            "--no-first-run",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-sync",
            "--disable-dev-shm-usage",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost",
        ];
        args.extend(flags.iter().chain(is_root().then_some(&"--no-sandbox")));
        let mut browser =
            Self { address, session: String::new(), _driver: driver, _scratch: scratch };
        let wanted = json!({"acceptInsecureCerts": true, "goog:chromeOptions": {"args": args}});
        let session = browser.call("", json!({"capabilities": {"alwaysMatch": wanted}}));
        browser.session = format!("/{}", session["sessionId"].as_str().unwrap());
        browser
    }

    /// Posts a WebDriver command of this session, such as `/url`, and returns its value.
    pub fn call(&self, command: &str, parameters: Value) -> Value {
        let (path, host) =
            (format!("/session{}{command}", self.session), format!("Host: {}", self.address));
        let body = parameters.to_string();
        let length = format!("Content-Length: {}", body.len());
        let reply = Client::connect(self.address)
            .begin("POST", &path, &[&host, &length])
            .send(body)
            .reply();
        assert_eq!(reply.status, 200, "{command}: {}", reply.text());
        serde_json::from_slice::<Value>(&reply.body).unwrap()["value"].take()
    }

    /// Returns once the page has loaded.
    pub fn open(&self, url: &str) {
        self.call("/url", json!({"url": url}));
    }

    /// Runs the body of a function in the page. A promise is awaited.
    pub fn run(&self, script: &str) -> Value {
        self.call("/execute/sync", json!({"script": script, "args": []}))
    }

    /// Waits until an expression is true in the page.
    pub fn wait_for(&self, condition: &str) {
        eventually(condition, || self.run(&format!("return Boolean({condition})")) == true);
    }

    pub fn devtools(&self, command: &str, parameters: Value) {
        self.call("/goog/cdp/execute", json!({"cmd": command, "params": parameters}));
    }

    /// Presses keys, wherever the focus is.
    pub fn press(&self, keys: &str) {
        let stroke =
            |key: char| ["keyDown", "keyUp"].map(|kind| json!({"type": kind, "value": key}));
        let strokes: Vec<_> = keys.chars().flat_map(stroke).collect();
        self.call(
            "/actions",
            json!({"actions": [{"type": "key", "id": "keys", "actions": strokes}]}),
        );
    }

    pub fn click(&self, selector: &str) {
        self.call(&format!("{}/click", self.element(selector)), json!({}));
    }

    pub fn type_into(&self, selector: &str, text: &str) {
        self.call(&format!("{}/value", self.element(selector)), json!({"text": text}));
    }

    fn element(&self, selector: &str) -> String {
        let found = self.call("/element", json!({"using": "css selector", "value": selector}));
        format!(
            "/element/{}",
            found.as_object().unwrap().values().next().unwrap().as_str().unwrap()
        )
    }
}

impl Drop for Browser {
    /// Killing the driver alone would leave Chromium running.
    fn drop(&mut self) {
        let (path, host) = (format!("/session{}", self.session), format!("Host: {}", self.address));
        Client::connect(self.address).ask("DELETE", &path, &[&host], b"");
    }
}
