import io

import boto3
import numpy as np
import pytest
from PIL import Image
from torch.utils.data import DataLoader, Dataset


class Photos(Dataset):  # your own code, which knows nothing of the plugin
    def __init__(self, bucket, keys):
        self.bucket, self.keys, self.s3 = bucket, keys, None

    def __len__(self):
        return len(self.keys)

    def __getitem__(self, index):
        self.s3 = self.s3 or boto3.client("s3")
        data = self.s3.get_object(Bucket=self.bucket, Key=self.keys[index])["Body"].read()
        return np.array(Image.open(io.BytesIO(data)).resize((224, 224)))


@pytest.mark.s3_dataset(samples=640)
@pytest.mark.s3_workers(6, 8)
@pytest.mark.gpu_trainer(samples_per_second=80)
@pytest.mark.throughput(min_gpu_utilization=0.9, max_requests_per_sample=1)
def test_gpu_stays_fed(s3_dataset, gpu_trainer, throughput_meter):
    photos = Photos(s3_dataset.bucket, s3_dataset.keys)
    loader = DataLoader(photos, batch_size=16, shuffle=True, num_workers=s3_dataset.workers)
    throughput_meter.run(loader, gpu_trainer)
