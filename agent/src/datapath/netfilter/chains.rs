//! Tables, chains and rules, whoever made them. The numbers are those of `nf_tables.h`.

use std::fmt;

use anyhow::Result;
use netlink_packet_netfilter::{
    NetfilterProtoFamily,
    nftables::{
        ChainAttribute, ChainMessage, NfTablesMessage, RuleAttribute, RuleMessage, TableAttribute,
        TableMessage,
    },
};
use nix::libc;

use super::netlink::{Object, Socket, Transaction};

/// Every kind of object names its table first.
pub(super) const TABLE_NAME: u16 = 1;
pub(super) const CHAIN_NAME: u16 = 3;
pub(super) const RULE_CHAIN: u16 = 2;
const CHAIN_HOOK: u16 = 4;
const CHAIN_POLICY: u16 = 5;
const HOOK_NUMBER: u16 = 1;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Chain {
    pub(super) family: NetfilterProtoFamily,
    pub(super) table: String,
    pub(crate) name: String,
    /// Only a base chain has one.
    pub(super) hook: Option<libc::c_int>,
    pub(super) drops_by_default: bool,
}

impl Chain {
    fn read(object: &Object) -> Option<Self> {
        let chain = object.attributes();
        Some(Self {
            family: object.family,
            table: chain.text(TABLE_NAME)?.into(),
            name: chain.text(CHAIN_NAME)?.into(),
            hook: chain.get(CHAIN_HOOK).and_then(|hook| hook.u32(HOOK_NUMBER)).map(u32::cast_signed),
            drops_by_default: chain.u32(CHAIN_POLICY) == Some(libc::NF_DROP as u32),
        })
    }

    pub(crate) fn drops_forwarded_by_default(&self) -> bool {
        self.hook == Some(libc::NF_INET_FORWARD) && self.drops_by_default
    }

    #[cfg(test)]
    pub(crate) fn named(table: &str, name: &str) -> Self {
        let (family, table, name) = (NetfilterProtoFamily::Inet, table.into(), name.into());
        Self { family, table, name, hook: None, drops_by_default: false }
    }
}

/// As `nft list chain` takes it.
impl fmt::Display for Chain {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = match self.family {
            NetfilterProtoFamily::IPv4 => "ip".into(),
            NetfilterProtoFamily::IPv6 => "ip6".into(),
            other => format!("{other:?}").to_lowercase(),
        };
        write!(f, "{family} {} {}", self.table.escape_debug(), self.name.escape_debug())
    }
}

impl Socket {
    pub(super) fn chains(&self) -> Result<Vec<Chain>> {
        Ok(self.dump(NetfilterProtoFamily::Unspec, all_chains())?.iter().filter_map(Chain::read).collect())
    }

    pub(super) fn rules(&self, chain: &Chain) -> Result<Vec<Object>> {
        let attributes =
            vec![RuleAttribute::Table(chain.table.clone()), RuleAttribute::Chain(chain.name.clone())];
        self.dump(chain.family, NfTablesMessage::GetRule(RuleMessage { attributes }))
    }

    /// A table with its chains and rules, in the kernel's own bytes.
    pub(super) fn outline(&self, family: NetfilterProtoFamily, table: &str) -> Result<Vec<u8>> {
        let requests = [
            NfTablesMessage::GetTable(TableMessage { attributes: Vec::new() }),
            all_chains(),
            NfTablesMessage::GetRule(RuleMessage { attributes: vec![RuleAttribute::Table(table.into())] }),
        ];
        let mut outline = Vec::new();
        for request in requests {
            let objects = self.dump(family, request)?.into_iter();
            let its_own = objects.filter(|object| object.attributes().text(TABLE_NAME) == Some(table));
            outline.extend(its_own.flat_map(|object| object.bytes));
        }
        Ok(outline)
    }
}

fn all_chains() -> NfTablesMessage {
    NfTablesMessage::GetChain(ChainMessage { attributes: Vec::new() })
}

impl Transaction {
    /// With its rules.
    pub(super) fn remove_chain(&mut self, Chain { family, table, name, .. }: Chain) {
        let attributes = vec![ChainAttribute::Table(table), ChainAttribute::Name(name)];
        self.push(family, NfTablesMessage::DeleteChain(ChainMessage { attributes }));
    }

    /// Adding it first makes sure that it exists.
    pub(super) fn remove_table(&mut self, family: NetfilterProtoFamily, name: &str) {
        for verb in [NfTablesMessage::NewTable, NfTablesMessage::DeleteTable] {
            let table = TableMessage { attributes: vec![TableAttribute::Name(name.into())] };
            self.push(family, verb(table));
        }
    }
}
