"""A real SeaweedFS, with keys that have the rights of a Kubeflow profile and no others."""

import json
import uuid

from minio import Minio

from support.servers import KEY_ID, SECRET, S3Server


class ProfileStore(S3Server):
    """`access_key` and `secret_key` are the profile's, and `root` is a place where they work.

    `client` is the administrator's. For pods, pass a `host` that they can reach, and give them `variables`.
    """

    bucket = "mlpipeline"
    access_key = "profile-key-id"
    secret_key = "profile-secret-7be02a"

    def __init__(self, folder, namespace="team", host="127.0.0.1", kind="seaweedfs"):
        super().__init__(kind, folder, host=host)
        self.root = f"s3://{self.bucket}/private/{namespace}"

        # Kubeflow's policy allows work on the objects in four folders, and nothing on the bucket itself.
        # SeaweedFS 4.00 stores it as these actions. They are set directly, because the IAM API of the
        # versions in conda-forge drops the final /* of a policy's paths, and then allows nothing.
        folders = ["shared", "artifacts", f"private/{namespace}", f"private-artifacts/{namespace}"]
        actions = [f"{verb}:{self.bucket}/{name}/*" for name in folders for verb in ("List", "Read", "Write")]
        identities = [
            _describe_identity("administrator", KEY_ID, SECRET, ["Admin"]),
            _describe_identity(namespace, self.access_key, self.secret_key, actions),
        ]
        (folder / "identities.json").write_text(json.dumps({"identities": identities}))
        self.options = [f"-s3.config={folder / 'identities.json'}"]

    @property
    def variables(self):
        return {
            "AWS_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": self.access_key,
            "AWS_SECRET_ACCESS_KEY": self.secret_key,
        }

    def use(self, monkeypatch):
        for name, value in self.variables.items():
            monkeypatch.setenv(name, value)
        return f"{self.root}/{uuid.uuid4().hex}"

    def connect_as_profile(self, region="us-east-1"):
        address = self.url.removeprefix("http://")
        return Minio(address, self.access_key, self.secret_key, secure=False, region=region)


def _describe_identity(name, access_key, secret_key, actions):
    credentials = [{"accessKey": access_key, "secretKey": secret_key}]
    return {"name": name, "credentials": credentials, "actions": actions}
