//! What `history` prints of one address, newest first.

use itertools::Itertools;
use serde_json::{Value, json};

use super::{
    query::{Page, Query},
    refusal::Refusal,
};
use crate::{
    admin::history::{self, Entry, moment},
    cluster::Cluster,
    selector, time,
};

const MAX_RECORDS: usize = 50;

pub(super) async fn view(cluster: &Cluster, query: &Query) -> Result<Value, Refusal> {
    let address = query.require("name", selector::ip_or_prefix)?;
    let history = history::read(cluster, address, query.read("time", time::past)?).await?;
    let records = history.records.iter().rev().map(|Entry { record, certain }| {
        json!({
            "holder": record.holder,
            "from": moment(record.from),
            "until": record.until.map(moment),
            "certain": certain,
        })
    });
    Ok(json!({
        "at": history.at.map(|at| [at.start, at.end].map(time::utc)),
        "records": Page::of(records.collect_vec(), 1, MAX_RECORDS),
        "caveats": history.caveats(),
    }))
}
