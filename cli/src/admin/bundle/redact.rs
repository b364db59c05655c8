//! Takes secrets out. Free-form fields keep only the values that Mooring reads, and all other text is
//! searched for the shapes of credentials.

use std::{cmp::Reverse, sync::LazyLock};

use itertools::Itertools;
use k8s_openapi::api::core::v1::Pod;
use mooring_api::keys::annotation::{ADDRESS_CHOICES, SOURCE_RANGES};
use regex::{Captures, Regex};
use serde_json::Value;

const REDACTED: &str = "REDACTED";
/// An environment's value that is shorter, such as `true`, would match ordinary words.
const SHORTEST_SECRET: usize = 6;

/// The domains of the labels and annotations that keep their values, with their subdomains.
const DOMAINS: [&str; 4] =
    ["sdn.cozystack.io", "networking.cozystack.io", "apps.cozystack.io", "internal.cozystack.io"];
/// Labels also keep those of Kubernetes, whose annotations may hold whole objects.
const LABEL_DOMAINS: [&str; 3] = ["kubernetes.io", "cozystack.io", "kubevirt.io"];
/// Those of Mooring's own provisioners. Another's may be a provider's key.
const PARAMETERS: [&str; 7] =
    ["addresses", "announce", "exclude", "interfaces", "ipv6PrefixLength", "loadBalancerClass", "pool"];
const VARIABLES: [&str; 1] = ["RUST_LOG"];

/// What is before a match's group `secret`, or after it, stays.
static SHAPES: LazyLock<[Regex; 5]> = LazyLock::new(|| {
    let name = r"(?i:token|secret|passw(?:or)?d|passphrase|credential|authorization|(?:api|access|private|client)[-_]?key)[\w-]*";
    let value = r#"\\".*?\\"|"(?:[^"\\\n]|\\.)*"|'[^'\n]*'|[^\s"',;&]+"#;
    [
        // Only what can be part of a block, since a tenant can get the first line of one into a log.
        r"(?<secret>-----BEGIN [A-Z0-9 ]+-----(?:[A-Za-z0-9+/=\s]|\\+[rn])*(?:-----END [A-Z0-9 ]+-----)?)",
        r"(?<secret>eyJ[\w-]+\.[\w-]+\.[\w-]*)",
        r"(?i:\b(?:bearer|basic) +)(?<secret>[\w.~+/=-]{6,})",
        r"://(?<secret>[^/\s@]+)@",
        &format!(r#"{name}\\?["']? *[:=] *(?<secret>{value})"#),
    ]
    .map(|pattern| Regex::new(pattern).expect("the pattern is valid"))
});

static LONG_WORD: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"(sha256:)?[A-Za-z0-9+/_-]{32,}={0,2}").expect("the pattern is valid"));

pub(super) struct Redactor {
    /// The values in the pods' environments, which their logs may repeat. The longest is first.
    known: Vec<String>,
}

impl Redactor {
    pub(super) fn new(pods: &[Pod]) -> Self {
        let containers = pods.iter().flat_map(|pod| &pod.spec).flat_map(|spec| &spec.containers);
        let variables = containers.flat_map(|container| &container.env).flatten();
        let values = variables.filter(|it| !VARIABLES.contains(&&*it.name)).filter_map(|it| it.value.clone());
        let known = values.filter(|value| value.len() >= SHORTEST_SECRET).unique();
        Self { known: known.sorted_by_key(|value| Reverse(value.len())).collect() }
    }

    /// For a log.
    pub(super) fn text(&self, text: &str) -> String {
        by_shape(&self.known.iter().fold(text.to_owned(), |text, known| text.replace(known, REDACTED)))
    }

    pub(super) fn json(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.json(item)),
            Value::Object(fields) => {
                fields.remove("managedFields");
                for (name, field) in fields {
                    by_field(name, field);
                    self.json(field);
                }
            }
            _ => {}
        }
    }
}

fn by_field(name: &str, field: &mut Value) {
    match name {
        "annotations" => keep_only(field, |key| {
            is_under(key, &DOMAINS) || key == SOURCE_RANGES || ADDRESS_CHOICES.contains(&key)
        }),
        "labels" => keep_only(field, |key| is_under(key, &LABEL_DOMAINS)),
        "parameters" => keep_only(field, |key| PARAMETERS.contains(&key)),
        "env" | "httpHeaders" => {
            for variable in field.as_array_mut().into_iter().flatten() {
                let is_harmless = VARIABLES.iter().any(|name| variable["name"] == *name);
                keep_only(variable, |key| key != "value" || is_harmless);
            }
        }
        // The value of `--token VALUE` has no shape of its own.
        "args" | "command" => {
            let words = field.as_array_mut().into_iter().flatten().skip(1);
            words.filter(|word| !word.as_str().is_some_and(|it| it.starts_with("--"))).for_each(blank);
        }
        _ => {}
    }
}

fn blank(value: &mut Value) {
    *value = REDACTED.into();
}

fn keep_only(map: &mut Value, is_kept: impl Fn(&str) -> bool) {
    map.as_object_mut().into_iter().flatten().filter(|(key, _)| !is_kept(key)).for_each(|(_, it)| blank(it));
}

fn is_under(key: &str, domains: &[&str]) -> bool {
    let Some((domain, _)) = key.split_once('/') else { return false };
    domains.iter().filter_map(|it| domain.strip_suffix(it)).any(|rest| rest.is_empty() || rest.ends_with('.'))
}

fn by_shape(text: &str) -> String {
    let replace = |found: &Captures| {
        let whole = found.get_match();
        let secret = found.name("secret").unwrap_or(whole);
        let before = &whole.as_str()[..secret.start() - whole.start()];
        let after = &whole.as_str()[secret.end() - whole.start()..];
        // A line of JSON stays one.
        let quote = ["\\\"", "\""].into_iter().find(|it| secret.as_str().starts_with(it)).unwrap_or_default();
        format!("{before}{quote}{REDACTED}{quote}{after}")
    };
    let text = SHAPES.iter().fold(text.to_owned(), |text, shape| shape.replace_all(&text, replace).into());
    let replace = |word: &Captures| if is_random(&word[0]) { REDACTED.into() } else { word[0].to_owned() };
    LONG_WORD.replace_all(&text, replace).into()
}

/// Whether a long word looks like base64 or hexadecimal, and not like a name, a UID, a path or a digest.
fn is_random(word: &str) -> bool {
    let has = |is: fn(&u8) -> bool| word.as_bytes().iter().any(is);
    let is_mixed = has(u8::is_ascii_uppercase) && has(u8::is_ascii_lowercase);
    let is_unbroken = word.split(['-', '_', '/']).any(|part| part.len() >= 32);
    !word.starts_with("sha256:") && has(u8::is_ascii_digit) && (is_mixed || is_unbroken)
}

#[cfg(test)]
mod tests {
    use serde_json::{from_value, json};

    use super::*;

    #[test]
    fn each_shape_of_credential_goes_and_the_words_around_it_stay() {
        for (text, left) in [
            ("got eyJhbGciOiJ9.eyJzdWIiOiJ9.c2ln-_ back", "got REDACTED back"),
            ("a -----BEGIN EC PRIVATE KEY-----\nMHcC\n-----END EC PRIVATE KEY----- b", "a REDACTED b"),
            ("cut -----BEGIN PRIVATE KEY-----\nMHcC", "cut REDACTED"),
            ("{\"a\":\"-----BEGIN X-----\"}\n{\"b\":1}", "{\"a\":\"REDACTED\"}\n{\"b\":1}"),
            ("sent bearer abc.def to it", "sent bearer REDACTED to it"),
            ("Authorization: Basic YTpiYzpk", "Authorization: REDACTED REDACTED"),
            ("via http://ada:hunter2@proxy:3128/", "via http://REDACTED@proxy:3128/"),
            ("--api-key=hunter2 --port=1", "--api-key=REDACTED --port=1"),
            ("DB_PASSWORD = 'two words'", "DB_PASSWORD = REDACTED"),
            (r#"{"token":"a \" b","level":"é"}"#, r#"{"token":"REDACTED","level":"é"}"#),
            (
                r#"{"message":"{\"clientSecret\": \"a b\"}"}"#,
                r#"{"message":"{\"clientSecret\": \"REDACTED\"}"}"#,
            ),
            ("key 0123456789abcdef0123456789abcdef.", "key REDACTED."),
            ("wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY=", "REDACTED"),
        ] {
            assert_eq!(by_shape(text), left);
        }
    }

    #[test]
    fn what_a_bug_report_needs_stays() {
        for text in [
            "tenant-a-vm-instance-standby-0a1b2c3d4e has 2001:db8::7 and 203.0.113.1",
            "6f1c2d3e-aaaa-4bbb-8ccc-0123456789ab",
            "/apis/v1/namespaces/mooring-system/pods/mooring-agent-node-1",
            "mooring@sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef",
            "show a ServiceAccount token for the audience mooring",
        ] {
            assert_eq!(by_shape(text), text);
        }
    }

    #[test]
    fn free_form_fields_keep_only_what_mooring_reads() {
        let variables =
            json!([{ "name": "A", "value": "hunter2" }, { "name": "RUST_LOG", "value": "mooring=debug" }]);
        let container =
            json!({ "name": "a", "env": variables, "args": ["run", "--port=1", "--key", "plum"] });
        let mut pod = json!({
            "metadata": {
                "annotations": {
                    "kubectl.kubernetes.io/last-applied-configuration": "plum",
                    "notsdn.cozystack.io/note": "plum",
                    "local.sdn.cozystack.io/egress": "Primary",
                    "ipaddress.local.sdn.cozystack.io/suspended": "leaked password: plum",
                },
                "labels": { "pin": "plum", "app.kubernetes.io/name": "mooring" },
                "managedFields": [{ "manager": "plum" }],
            },
            "spec": { "containers": [container], "parameters": { "account": { "pin": "plum" }, "pool": "edge" } },
        });
        let redactor = Redactor::new(&[from_value(pod.clone()).unwrap()]);
        redactor.json(&mut pod);
        let text = pod.to_string();
        assert!(!text.contains("plum") && !text.contains("hunter2"), "{text}");
        for kept in ["Primary", "leaked", "\"mooring\"", "mooring=debug", "run", "--port=1", "edge"] {
            assert!(text.contains(kept), "{kept} is not in {text}");
        }
        assert_eq!(redactor.text("read hunter2 at mooring=debug"), "read REDACTED at mooring=debug");
    }
}
