//! Renders the CRDs as templates of the chart, compiles the agent's rules, and writes the reference.

mod rules;

use std::{collections::BTreeMap, fs, path::PathBuf};

use anyhow::{Result, bail, ensure};
use lab::paths;

use crate::{build, reference, setup};

pub(crate) fn run(check: bool) -> Result<()> {
    write_crds(check)?;
    let sh = build::shell()?;
    setup::everything(&sh)?;
    rules::compile(&sh, check)?;
    build::binaries(&sh)?;
    let page = reference::page(&sh)?;
    if sh.read_file(reference::PAGE).ok().as_ref() != Some(&page) {
        ensure!(!check, "{} is stale: run `cargo xtask generate`", reference::PAGE);
        sh.write_file(reference::PAGE, page)?;
    }
    Ok(())
}

fn write_crds(check: bool) -> Result<()> {
    let folder = paths::chart().join("templates/crds");
    let wanted = templates()?;
    fs::create_dir_all(&folder)?;
    let mut present = BTreeMap::new();
    for entry in fs::read_dir(&folder)? {
        let entry = entry?;
        present.insert(PathBuf::from(entry.file_name()), fs::read_to_string(entry.path())?);
    }
    if present == wanted {
        return Ok(());
    }
    ensure!(!check, "the chart's CRDs are stale: run `cargo xtask generate`");
    present.keys().try_for_each(|name| fs::remove_file(folder.join(name)))?;
    Ok(wanted.iter().try_for_each(|(name, text)| fs::write(folder.join(name), text))?)
}

/// CRDs are templates because helm never upgrades `crds/`. They are kept on uninstall because
/// helm would otherwise delete them, and every address with them.
fn templates() -> Result<BTreeMap<PathBuf, String>> {
    let mut templates = BTreeMap::new();
    for mut crd in mooring_api::crds() {
        crd.metadata
            .annotations
            .get_or_insert_default()
            .insert("helm.sh/resource-policy".into(), "keep".into());
        let yaml = serde_saphyr::to_string(&crd)?.replace("{{", r#"{{ "{{" }}"#);
        let stage = stage_of(&crd.spec.names.kind)?;
        let text = format!(
            "{{{{- /* Written by `cargo xtask generate` from the types in api/. */ -}}}}\n\
             {{{{- if .Values.{stage}.enabled }}}}\n{yaml}{{{{- end }}}}\n"
        );
        templates.insert(format!("{}.yaml", crd.spec.names.plural).into(), text);
    }
    Ok(templates)
}

/// The chart value that switches a kind on.
fn stage_of(kind: &str) -> Result<&'static str> {
    Ok(match kind {
        "IPAddressClass" | "IPAddress" | "IPAddressClaim" | "IPAddressAllowance" => "ledger",
        "EndpointAttachment" => "attachments",
        "NATMap" | "NATNode" | "NATConfig" => "placement",
        "IPAddressHistory" | "IPAddressHistorySlice" => "history",
        _ => bail!("no stage of the chart installs {kind}: add it to xtask/src/generate.rs"),
    })
}
