//! One connection to a broker of the source: TLS, the login, and one request at a time.

use std::collections::BTreeMap;
use std::time::Duration;

use abreast_net::scram::{Mechanism, Password};
use anyhow::{Context, bail, ensure};
use bytes::{BufMut, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::rustls::pki_types::ServerName;

use super::wire::{Reader, Writer};
use super::{Api, check_code};
use crate::metadata::SourceLogin;

const CLIENT_ID: &str = "abreast-mirror";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_RESPONSE_BYTES: usize = 100 << 20;

const API_VERSIONS: Api = Api { name: "ApiVersions", key: 18, versions: &[0], flexible_from: 3 };
const SASL_HANDSHAKE: Api = Api { name: "SaslHandshake", key: 17, versions: &[1], flexible_from: i16::MAX };
const SASL_AUTHENTICATE: Api = Api { name: "SaslAuthenticate", key: 36, versions: &[0], flexible_from: 2 };

trait Stream: AsyncRead + AsyncWrite + Unpin {}
impl<T: AsyncRead + AsyncWrite + Unpin> Stream for T {}

/// A connection that has logged in. After a call that has failed or was cancelled, it must be dropped.
pub(super) struct Connection {
    stream: Box<dyn Stream>,
    /// For each API key, the lowest and the highest version that the broker serves.
    versions: BTreeMap<i16, (i16, i16)>,
    correlation_id: i32,
}

impl Connection {
    pub async fn open(
        address: &str,
        tls: Option<&TlsConnector>,
        login: Option<&SourceLogin>,
    ) -> anyhow::Result<Connection> {
        let connect = async {
            let tcp = TcpStream::connect(address).await?;
            tcp.set_nodelay(true)?;
            let Some(tls) = tls else { return anyhow::Ok(Box::new(tcp) as Box<dyn Stream>) };
            let host = address.rsplit_once(':').map_or(address, |(host, _)| host).trim_matches(['[', ']']);
            Ok(Box::new(
                tls.connect(ServerName::try_from(host.to_owned())?, tcp)
                    .await
                    .context("TLS has failed; check security.protocol and the truststore")?,
            ))
        };
        let stream = timeout(CONNECT_TIMEOUT, connect).await.ok().context("it does not answer")??;
        let mut connection = Connection { stream, versions: [(API_VERSIONS.key, (0, 0))].into(), correlation_id: 0 };
        let mut response = connection
            .call(&API_VERSIONS, |_| ())
            .await
            .context("if the broker is running, check security.protocol and the client's certificate")?;
        check_code(response.i16()?)?;
        connection.versions = response.array(|api| Ok((api.i16()?, (api.i16()?, api.i16()?))))?.into_iter().collect();
        if let Some(login) = login {
            connection.log_in(login).await.context("the login has failed")?;
        }
        Ok(connection)
    }

    async fn log_in(&mut self, SourceLogin { mechanism, user, password }: &SourceLogin) -> anyhow::Result<()> {
        let mut handshake = self.call(&SASL_HANDSHAKE, |request| _ = request.text(mechanism)).await?;
        check_code(handshake.i16()?).with_context(|| format!("the listener does not offer {mechanism}"))?;
        let Some(hash) = Mechanism::BOTH.into_iter().find(|hash| hash.name() == mechanism) else {
            return self.sasl_step(&format!("\0{user}\0{password}")).await.map(drop);
        };
        let password = Password::new(user.clone(), password.clone());
        let greeting = password.client_first();
        let challenge = self.sasl_step(&greeting).await?;
        let (proof, expected) = password.prove(hash, &greeting, &challenge).context("the challenge is not SCRAM's")?;
        ensure!(self.sasl_step(&proof).await? == expected.as_bytes(), "the broker does not know the password");
        Ok(())
    }

    async fn sasl_step(&mut self, message: &str) -> anyhow::Result<BytesMut> {
        let mut response = self
            .call(&SASL_AUTHENTICATE, |request| _ = request.length(Some(message.len())).raw(message.as_bytes()))
            .await?;
        check_code(response.i16()?).context("the user or the password is wrong")?;
        response.text()?;
        response.bytes()
    }

    /// Uses the first of the API's versions that the broker serves.
    pub async fn call(&mut self, api: &Api, write: impl FnOnce(&mut Writer)) -> anyhow::Result<Reader> {
        let served = self.versions.get(&api.key).map(|&(lowest, highest)| lowest..=highest);
        let Some(&version) =
            api.versions.iter().find(|version| served.as_ref().is_some_and(|served| served.contains(version)))
        else {
            bail!(
                "it does not serve {} in version {:?}; a mirror needs a broker's port, and Kafka 2.1 or later",
                api.name,
                api.versions
            );
        };
        let is_flexible = version >= api.flexible_from;
        self.correlation_id = self.correlation_id.wrapping_add(1);
        let mut request = Writer { bytes: Vec::new(), version, is_flexible: false };
        request.i32(0).i16(api.key).i16(version).i32(self.correlation_id).text(CLIENT_ID).is_flexible = is_flexible;
        write(request.end_struct());
        let len = request.end_struct().bytes.len() as i32 - 4;
        request.bytes[..4].copy_from_slice(&len.to_be_bytes());
        let exchanged =
            timeout(REQUEST_TIMEOUT, self.exchange(&request.bytes)).await.ok().context("no answer in time").flatten();
        let mut response =
            Reader { bytes: exchanged.with_context(|| format!("{} has failed", api.name))?, version, is_flexible };
        ensure!(response.i32()? == self.correlation_id, "it does not speak Kafka's protocol");
        response.end_struct().map(|()| response)
    }

    async fn exchange(&mut self, request: &[u8]) -> anyhow::Result<BytesMut> {
        self.stream.write_all(request).await?;
        self.stream.flush().await?;
        let len = self
            .stream
            .read_u32()
            .await
            .context("the broker has closed the connection, as it does if a login is missing")?
            as usize;
        ensure!(len <= MAX_RESPONSE_BYTES, "the response has {len} bytes, and the limit is {MAX_RESPONSE_BYTES}");
        let mut response = BytesMut::with_capacity(len);
        while response.len() < len {
            let missing = len - response.len();
            ensure!(
                self.stream.read_buf(&mut (&mut response).limit(missing)).await? > 0,
                "the broker has closed the connection"
            );
        }
        Ok(response)
    }
}
