//! The page's files. They hold nothing of the job, and need no token.

use crate::answer::{Answer, content};

macro_rules! embedded {
    ($($name:literal),* $(,)?) => {
        [$(($name, include_str!(concat!("../page/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = &embedded![
    "index.html",
    "icon.svg",
    "style.css",
    "main.js",
    "api.js",
    "charts.js",
    "containers.js",
    "dom.js",
    "events.js",
    "figures.js",
    "format.js",
    "forms.js",
    "marks.js",
    "plugins.js",
    "shards.js",
    "uplot/uPlot.iife.min.js",
    "uplot/uPlot.min.css",
    "uplot/LICENSE",
];

pub(crate) fn find(path: &str) -> Option<Answer> {
    let name = if path == "/" { "index.html" } else { path.strip_prefix('/')? };
    let (_, text) = FILES.iter().find(|(own, _)| *own == name)?;
    let kind = match name.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/plain; charset=utf-8",
    };
    Some(content(kind, *text))
}
