//! The page's files, built into the plugin. They hold nothing of any cluster.

macro_rules! embed {
    ($($name:literal),* $(,)?) => {
        &[$(($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/web/src/", $name)))),*]
    };
}

const FILES: &[(&str, &str)] = embed![
    "index.html",
    "icon.svg",
    "style.css",
    "api.js",
    "chain.js",
    "charts.js",
    "dom.js",
    "format.js",
    "keys.js",
    "main.js",
    "parts.js",
    "route.js",
    "views/address.js",
    "views/addresses.js",
    "views/history.js",
    "views/hostname.js",
    "views/nodes.js",
    "views/overview.js",
];

/// The content type and the text of the file at a URL's path.
pub(super) fn find(path: &str) -> Option<(&'static str, &'static str)> {
    let wanted = if path == "/" { "index.html" } else { path.strip_prefix('/')? };
    let (name, text) = FILES.iter().find(|(name, _)| *name == wanted)?;
    let content_type = match name.rsplit_once('.')?.1 {
        "html" => "text/html; charset=utf-8",
        "css" => "text/css; charset=utf-8",
        "js" => "text/javascript; charset=utf-8",
        "svg" => "image/svg+xml",
        _ => return None,
    };
    Some((content_type, text))
}

#[cfg(test)]
mod tests {
    use std::{fs, path::Path};

    use super::*;

    #[test]
    fn every_file_of_the_page_is_served() {
        for folder in ["", "views/"] {
            let files = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("web/src").join(folder));
            let names = files.unwrap().map(|file| file.unwrap().file_name().into_string().unwrap());
            for name in names.filter(|name| name != "views" && !name.ends_with(".d.ts")) {
                assert!(find(&format!("/{folder}{name}")).is_some(), "{name}");
            }
        }
    }
}
