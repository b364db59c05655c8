//! Who may ask. Other users of this machine can reach loopback, and so can any site that the browser has open.

use http::{
    HeaderMap, Method,
    header::{AUTHORIZATION, HOST, ORIGIN},
    request::Parts,
};
use itertools::Itertools;
use sha2::{Digest, Sha256};

use super::refusal::Refusal;

pub(super) struct Guard {
    port: u16,
    /// Digests are compared, so that the time it takes says nothing of the token.
    token_digest: [u8; 32],
}

impl Guard {
    pub(super) fn new(port: u16, token: &str) -> Self {
        Self { port, token_digest: Sha256::digest(token).into() }
    }

    /// For every request. A foreign `Host` is what DNS rebinding looks like.
    pub(super) fn check_source(&self, request: &Parts) -> Result<(), Refusal> {
        let host = request.headers.get_all(HOST).iter().exactly_one().ok().and_then(|it| it.to_str().ok());
        let host = host.filter(|host| self.is_own(host) && request.uri.authority().is_none());
        let own_origin = format!("http://{}", host.ok_or(Refusal::ForeignHost(self.port))?);
        let mut origins = request.headers.get_all(ORIGIN).iter();
        if !origins.all(|origin| origin.as_bytes().eq_ignore_ascii_case(own_origin.as_bytes())) {
            return Err(Refusal::ForeignOrigin);
        }
        if request.method == Method::GET { Ok(()) } else { Err(Refusal::NotGet) }
    }

    /// For all data. It is no cookie, since a browser sends those to every port of a host.
    pub(super) fn check_token(&self, headers: &HeaderMap) -> Result<(), Refusal> {
        let token = headers.get(AUTHORIZATION).and_then(|value| value.as_bytes().strip_prefix(b"Bearer "));
        match token {
            Some(token) if Sha256::digest(token)[..] == self.token_digest => Ok(()),
            _ => Err(Refusal::NoToken),
        }
    }

    fn is_own(&self, host: &str) -> bool {
        let (name, port) = host.split_once(':').unwrap_or((host, "80"));
        (name == "127.0.0.1" || name.eq_ignore_ascii_case("localhost")) && port == self.port.to_string()
    }
}

#[cfg(test)]
mod tests {
    use http::Request;

    use super::*;

    #[test]
    fn only_one_host_header_with_our_own_name_and_port_passes() {
        let passes = |port, uri: &str, hosts: &[&str]| {
            let request = hosts.iter().fold(Request::get(uri), |request, host| request.header(HOST, *host));
            Guard::new(port, "").check_source(&request.body(()).unwrap().into_parts().0).is_ok()
        };
        assert!(passes(9735, "/", &["LocalHost:9735"]));
        assert!(passes(80, "/", &["127.0.0.1"]));
        assert!(!passes(9735, "http://example.com/", &["localhost:9735"]));
        for hosts in [
            &[][..],
            &["localhost"],
            &["localhost:9736"],
            &["localhost.example.com:9735"],
            &["localhost:9735@example.com"],
            &["localhost:9735", "example.com"],
        ] {
            assert!(!passes(9735, "/", hosts), "{hosts:?}");
        }
    }
}
