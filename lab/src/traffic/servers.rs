//! Real nginx, sshd, vsftpd and Traefik in a guest.

use std::{
    fs,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::Result;
use mooring_api::Family;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{
    Host, Process,
    cluster::objects::{Edit, named},
    eventually, paths,
};

/// It ends when this is dropped.
pub struct Daemon {
    _process: Process,
    folder: TempDir,
}

/// Who opens FTP's data connection.
#[derive(Clone, Copy)]
pub enum FtpMode {
    /// The server.
    Active,
    /// The client.
    Passive,
}

fn unpacked(host: &Host, program: &str) -> Command {
    let (root, mut command) = (paths::servers(), host.command(paths::servers().join(program)));
    let libraries =
        ["usr/lib/x86_64-linux-gnu", "lib/x86_64-linux-gnu"].map(|it| root.join(it).display().to_string());
    command.env("LD_LIBRARY_PATH", libraries.join(":")).stdin(Stdio::null());
    command
}

impl Daemon {
    /// Serves each name on its port, with a certificate of its own, but port 80 without TLS. A site answers with its name.
    pub async fn nginx(host: &Host, sites: &[(&str, u16)]) -> Result<Self> {
        let folder = TempDir::new()?;
        let path = folder.path().display();
        let mut config =
            format!("daemon off; master_process off; pid {path}/pid; events {{}} http {{ access_log off;");
        for kind in ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"] {
            config += &format!("{kind}_temp_path {path};");
        }
        for (name, port) in sites {
            let made = rcgen::generate_simple_self_signed([name.to_string()])?;
            fs::write(format!("{path}/{name}.crt"), made.cert.pem())?;
            fs::write(format!("{path}/{name}.key"), made.signing_key.serialize_pem())?;
            let tls = if *port == 80 { "" } else { "ssl" };
            config += &format!(
                "server {{ listen {port} {tls}; listen [::]:{port} {tls}; ssl_certificate {path}/{name}.crt; \
                 ssl_certificate_key {path}/{name}.key; return 200 {name}; }}"
            );
        }
        fs::write(format!("{path}/nginx.conf"), config + "}")?;
        let mut nginx = unpacked(host, "usr/sbin/nginx");
        nginx.args(["-e", "stderr", "-c", &format!("{path}/nginx.conf")]);
        Self { _process: host.spawn(&mut nginx)?.into(), folder }.listening(host, sites[0].1).await
    }

    /// What curl on `client` gets from `address`, if that shows the certificate of `name`.
    pub fn curl(&self, client: &super::End, name: &str, address: std::net::IpAddr) -> Result<String> {
        let (certificate, source) = (self.file(&format!("{name}.crt")), client.ip.to_string());
        let route = format!("{name}:443:{}", std::net::SocketAddr::new(address, 443));
        let options =
            ["--silent", "--show-error", "--max-time", "20", "--noproxy", "*", "--interface", &source];
        client.host.exec(
            &[
                &["curl"],
                &options[..],
                &["--cacert", &certificate, "--connect-to", &route, &format!("https://{name}/")],
            ]
            .concat(),
        )
    }

    /// The Secret `NAMESPACE/NAME` with a site's certificate, for a Gateway that ends its TLS.
    pub fn secret(&self, site: &str, id: &str) -> Result<Value> {
        let [certificate, key] =
            ["crt", "key"].map(|it| fs::read_to_string(self.file(&format!("{site}.{it}"))));
        let data = json!({ "tls.crt": certificate?, "tls.key": key? });
        Ok(named("v1", "Secret", id).with("type", "kubernetes.io/tls").with("stringData", data))
    }

    /// Serves the Gateways of the class `traefik` on these ports, and gives each `address` as its own.
    pub async fn traefik(host: &Host, ports: &[u16], address: std::net::IpAddr) -> Result<Self> {
        let mut traefik = host.command(paths::traefik().join("bin/traefik"));
        traefik.args(ports.iter().map(|port| format!("--entrypoints.p{port}.address=:{port}"))).args([
            "--global.checknewversion=false",
            "--providers.providersthrottleduration=100ms",
            "--providers.kubernetesgateway.experimentalchannel",
            &format!("--providers.kubernetesgateway.statusaddress.ip={address}"),
        ]);
        let folder = TempDir::new()?;
        traefik.stdin(Stdio::null()).stdout(fs::File::create(folder.path().join("log"))?);
        Self { _process: host.spawn(&mut traefik)?.into(), folder }.listening(host, ports[0]).await
    }

    /// What Traefik has logged.
    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(self.file("log"))?)
    }

    /// On port 22, for root with a key that is made for it.
    pub async fn sshd(host: &Host) -> Result<Self> {
        let folder = TempDir::new()?;
        let path = folder.path().display();
        for key in ["host", "user"] {
            let file = format!("{path}/{key}");
            host.output(
                unpacked(host, "usr/bin/ssh-keygen").args(["-q", "-t", "ed25519", "-N", "", "-f", &file]),
            )?;
        }
        // sshd wants an account and a folder for its unprivileged half, which only it gets to see.
        let accounts = "root:*:0:0::/:/bin/sh\nsshd:*:65534:65534::/run/sshd:/bin/false\n";
        fs::write(format!("{path}/passwd"), accounts)?;
        let config = format!(
            "HostKey {path}/host\nAuthorizedKeysFile {path}/user.pub\nStrictModes no\nPidFile none\nLogLevel ERROR\n"
        );
        fs::write(format!("{path}/config"), config)?;
        let script = format!(
            "mount --bind {path}/passwd /etc/passwd && mount -t tmpfs none /run && mkdir /run/sshd && \
             exec {}/usr/sbin/sshd -D -e -f {path}/config",
            paths::servers().display()
        );
        let mut sshd = host.command("unshare");
        sshd.envs(unpacked(host, "").get_envs().filter_map(|(name, value)| Some((name, value?))));
        sshd.args(["--mount", "sh", "-c", &script]);
        Self { _process: host.spawn(&mut sshd)?.into(), folder }.listening(host, 22).await
    }

    /// Logs in from `client`, and gives what the server says of the connection: both addresses, each with its port.
    pub fn ssh(&self, client: &super::End, to: std::net::SocketAddr) -> Result<String> {
        let mut ssh = unpacked(&client.host, "usr/bin/ssh");
        let options = [
            "BatchMode=yes",
            "StrictHostKeyChecking=no",
            "UserKnownHostsFile=/dev/null",
            "ConnectTimeout=20",
        ];
        ssh.args(options.iter().flat_map(|option| ["-o", option])).args([
            "-F",
            "none",
            "-i",
            &self.file("user"),
        ]);
        ssh.args([
            "-b",
            &client.ip.to_string(),
            "-p",
            &to.port().to_string(),
            &format!("root@{}", to.ip()),
            "echo $SSH_CONNECTION",
        ]);
        let output = client.host.output(&mut ssh)?;
        anyhow::ensure!(output.status.success(), "ssh: {}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?.trim().into())
    }

    /// Offers one file to anonymous users, on port 21 of all the host's addresses of a family.
    pub async fn vsftpd(host: &Host, family: Family, name: &str, content: &str) -> Result<Self> {
        let folder = TempDir::new()?;
        let path = folder.path().display();
        fs::write(format!("{path}/{name}"), content)?;
        let listen = if family == Family::IPv4 { "listen=YES" } else { "listen=NO listen_ipv6=YES" };
        // The lab is its sandbox, so it needs no account or namespaces of its own.
        let config = format!(
            "{listen} anonymous_enable=YES anon_root={path} connect_from_port_20=YES run_as_launching_user=YES \
             ftp_username=root seccomp_sandbox=NO isolate=NO isolate_network=NO "
        );
        fs::write(format!("{path}/config"), config.replace(' ', "\n"))?;
        let mut vsftpd = unpacked(host, "usr/sbin/vsftpd");
        vsftpd.arg(format!("{path}/config"));
        Self { _process: host.spawn(&mut vsftpd)?.into(), folder }.listening(host, 21).await
    }

    /// Downloads a file with curl. In IPv4 each side dials the very address that the other names.
    pub fn ftp(
        &self,
        client: &super::End,
        server: std::net::IpAddr,
        mode: FtpMode,
        name: &str,
    ) -> Result<String> {
        let mode = match mode {
            FtpMode::Active => "--ftp-port - --disable-eprt",
            FtpMode::Passive => "--ftp-pasv --disable-epsv --no-ftp-skip-pasv-ip",
        };
        let (source, server) = (client.ip, std::net::SocketAddr::new(server, 21));
        client.host.sh(&format!(
            "curl --silent --show-error --globoff --max-time 20 --interface {source} {mode} 'ftp://{server}/{name}'"
        ))
    }

    fn file(&self, name: &str) -> String {
        Path::join(self.folder.path(), name).display().to_string()
    }

    async fn listening(self, host: &Host, port: u16) -> Result<Self> {
        let check = format!("ss --listening --tcp --no-header sport = :{port} | grep .");
        eventually(&format!("a server listens on port {port}"), async || host.sh(&check)).await.map(|_| self)
    }
}
