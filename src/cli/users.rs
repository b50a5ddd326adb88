//! `abreast users`: sets, lists and deletes users' passwords.

use std::io::IsTerminal;

use abreast_client::Client;
use anyhow::ensure;
use clap::{Args, Subcommand};
use serde_json::json;

use super::options::{ConnectionOptions, read_password};
use super::output::{self, escape_name, json_or_line};

/// The options of `abreast users`.
#[derive(Args)]
pub(super) struct Users {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    connection: ConnectionOptions,
}

/// The subcommands of `abreast users`.
#[derive(Subcommand)]
enum Action {
    /// Create a user, or change a user's password. The password is prompted for, or read from standard input
    Set {
        /// The user's name
        name: String,
        /// Generate a strong password, and print it
        #[arg(long)]
        generate: bool,
    },
    /// List the users who have passwords
    List,
    /// Delete a user's password. The user's ACLs are kept
    Delete {
        /// The user's name
        name: String,
    },
}

fn prompt_for_password() -> anyhow::Result<String> {
    if !std::io::stdin().is_terminal() {
        return read_password(std::io::stdin(), "standard input");
    }
    let terminal = console::Term::stderr();
    let [first, second] =
        ["Password: ", "Again: "].map(|prompt| terminal.write_str(prompt).and_then(|()| terminal.read_secure_line()));
    let password = first?;
    ensure!(password == second?, "the two passwords differ");
    Ok(password)
}

impl Users {
    pub async fn run(self) -> anyhow::Result<()> {
        let json = self.connection.json;
        let password = match self.action {
            Action::Set { generate: true, .. } => abreast_net::scram::random_text(),
            Action::Set { .. } => prompt_for_password()?,
            _ => String::new(),
        };
        let work = async |client: &Client| {
            let admin = client.admin();
            match self.action {
                Action::Set { name, generate } => {
                    admin.set_password(&name, &password).await?;
                    let text = if generate {
                        password.clone()
                    } else {
                        format!("User {} has the new password.", escape_name(&name))
                    };
                    json_or_line(json, json!({"user": name, "password": generate.then_some(password)}), text)?;
                }
                Action::Delete { name } => {
                    admin.delete_user(&name).await?;
                    json_or_line(
                        json,
                        json!({"user": name, "deleted": true}),
                        format_args!("User {} is deleted. Its ACLs stay.", escape_name(&name)),
                    )?;
                }
                Action::List if json => {
                    let users = admin
                        .list_users()
                        .await?
                        .into_iter()
                        .map(|user| json!({"name": user.name, "mechanisms": user.mechanisms}));
                    output::line(json!({"users": users.collect::<Vec<_>>()}))?;
                }
                Action::List => {
                    let rows = admin
                        .list_users()
                        .await?
                        .into_iter()
                        .map(|user| [escape_name(&user.name), user.mechanisms.join(",")]);
                    output::table(["User", "Mechanisms"], rows)?;
                }
            }
            Ok(())
        };
        self.connection.with_client(work).await
    }
}
